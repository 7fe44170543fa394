"""Llama: grouped-query attention and a SwiGLU MLP, each after an RMSNorm."""

from zoo_core.layers import Attention, Decoder, GatedMLP, Heads, PreNormLayer, RMSNorm
from zoo_core.plugin import Spec
from zoo_llama.config import LlamaConfig


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(LlamaConfig)
    layer = PreNormLayer(
        RMSNorm(config.hidden_size, config.rms_norm_eps, spec),
        Attention(config.hidden_size, Heads.of(config), spec, config.rope),
        GatedMLP(config.hidden_size, config.intermediate_size, spec),
    )
    return Decoder(config, spec, [layer] * config.num_hidden_layers)
