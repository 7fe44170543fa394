"""The published Qwen3.5 models: their `text_config`."""

from typing import Any

from zoo_core import NamedModel

_FEWER_EXPERTS = {"num_experts": 16}


def _qwen3_5(size: str, layers: int, **sizes: Any) -> NamedModel:
    config = {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-6,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "tie_word_embeddings": True,
        "eos_token_id": 248044,
        **sizes,
    }
    return NamedModel(
        name=f"qwen3.5-{size.lower()}",
        repository=f"Qwen/Qwen3.5-{size}",
        config=config,
        # The fourth layer is the first with full attention.
        reductions={"num_hidden_layers": 4, **(_FEWER_EXPERTS if "num_experts" in sizes else {})},
    )


MODELS = [
    _qwen3_5(
        "0.8B",
        layers=24,
        hidden_size=1024,
        intermediate_size=3584,
        num_attention_heads=8,
        num_key_value_heads=2,
        linear_num_value_heads=16,
    ),
    _qwen3_5(
        "4B",
        layers=32,
        hidden_size=2560,
        intermediate_size=9216,
        num_attention_heads=16,
        num_key_value_heads=4,
        linear_num_value_heads=32,
    ),
    _qwen3_5(
        "35B-A3B",
        layers=40,
        model_type="qwen3_5_moe_text",
        hidden_size=2048,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        num_experts=256,
        num_experts_per_tok=8,
        num_attention_heads=16,
        num_key_value_heads=2,
        linear_num_value_heads=32,
        tie_word_embeddings=False,
    ),
]
