"""The published Qwen3 models."""

from dataclasses import replace

from zoo_core import NamedModel


def _qwen3(size: str, layers: int, width: int, inner: int, heads: int, *, tied: bool) -> NamedModel:
    config = {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "tie_word_embeddings": tied,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
    }
    return NamedModel(
        name=f"qwen3-{size.lower()}",
        repository=f"Qwen/Qwen3-{size}",
        config=config,
        reductions={"num_hidden_layers": 2},
    )


def _with_experts(size: str, expert_inner: int, **sizes: int) -> NamedModel:
    dense = _qwen3(size, **sizes, tied=False)
    config = {
        **dense.config,
        "model_type": "qwen3_moe",
        "num_key_value_heads": 4,
        "moe_intermediate_size": expert_inner,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    }
    return replace(dense, config=config, reductions={**dense.reductions, "num_experts": 16})


MODELS = [
    _qwen3("0.6B", layers=28, width=1024, inner=3072, heads=16, tied=True),
    _qwen3("1.7B", layers=28, width=2048, inner=6144, heads=16, tied=True),
    _qwen3("4B", layers=36, width=2560, inner=9728, heads=32, tied=True),
    _qwen3("8B", layers=36, width=4096, inner=12288, heads=32, tied=False),
    _qwen3("14B", layers=40, width=5120, inner=17408, heads=40, tied=False),
    _qwen3("32B", layers=64, width=5120, inner=25600, heads=64, tied=False),
    _with_experts("30B-A3B", 768, layers=48, width=2048, inner=6144, heads=32),
    _with_experts("235B-A22B", 1536, layers=94, width=4096, inner=12288, heads=64),
]
