"""The published dense Qwen3.5 models: their `text_config`."""

from zoo_core import NamedModel


def _qwen3_5(size: str, layers: int, **sizes: int) -> NamedModel:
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
        reductions={"num_hidden_layers": 4},  # the fourth is the first with full attention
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
]
