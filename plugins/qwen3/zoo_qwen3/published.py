"""The published dense Qwen3 models."""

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


MODELS = [
    _qwen3("0.6B", layers=28, width=1024, inner=3072, heads=16, tied=True),
    _qwen3("1.7B", layers=28, width=2048, inner=6144, heads=16, tied=True),
    _qwen3("4B", layers=36, width=2560, inner=9728, heads=32, tied=True),
    _qwen3("8B", layers=36, width=4096, inner=12288, heads=32, tied=False),
    _qwen3("14B", layers=40, width=5120, inner=17408, heads=40, tied=False),
    _qwen3("32B", layers=64, width=5120, inner=25600, heads=64, tied=False),
]
