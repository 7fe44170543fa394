"""The published gpt-oss models."""

from zoo_core import NamedModel


def _gpt_oss(size: str, layers: int, experts: int) -> NamedModel:
    config = {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": layers,
        "layer_types": ["sliding_attention", "full_attention"] * (layers // 2),
        "sliding_window": 128,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "num_local_experts": experts,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "original_max_position_embeddings": 4096,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
        },
        "quantization_config": {"quant_method": "mxfp4"},
        "tie_word_embeddings": False,
        "eos_token_id": 200002,
    }
    return NamedModel(
        name=f"gpt-oss-{size}",
        repository=f"openai/gpt-oss-{size}",
        config=config,
        reductions={"num_hidden_layers": 2, "num_local_experts": 8},
    )


MODELS = [_gpt_oss("20b", layers=24, experts=32), _gpt_oss("120b", layers=36, experts=128)]
