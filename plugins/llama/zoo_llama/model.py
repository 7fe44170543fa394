"""Llama: grouped-query attention and a SwiGLU MLP."""

from typing import Literal

from zoo_core.ops import Decoder, GatedMlp, GroupedQueryAttention, Layer
from zoo_core.plugin import GroupedQueryConfig, Spec


class LlamaConfig(GroupedQueryConfig, frozen=True):
    mlp_bias: Literal[False] = False


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(LlamaConfig)
    layer = Layer(
        attention=GroupedQueryAttention(config, spec),
        mlp=GatedMlp(config.hidden_size, config.intermediate_size, spec),
    )
    return Decoder(config, spec, [layer] * config.num_hidden_layers)
