"""Qwen3: grouped-query attention with a norm on each query and key head, and a SwiGLU MLP."""

from typing import Literal

from zoo_core.ops import Decoder, GatedMlp, GroupedQueryAttention, Layer
from zoo_core.plugin import GroupedQueryConfig, Size, Spec


class Qwen3Config(GroupedQueryConfig, frozen=True):
    # transformers' defaults, which are not derived from the other sizes.
    head_dim: Size = 128
    num_key_value_heads: Size | None = 32
    # No published Qwen3 has a sliding window.
    use_sliding_window: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] | None = None


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(Qwen3Config)
    layer = Layer(
        attention=GroupedQueryAttention(config, spec, head_norm=True),
        mlp=GatedMlp(config.hidden_size, config.intermediate_size, spec),
    )
    return Decoder(config, spec, [layer] * config.num_hidden_layers)
