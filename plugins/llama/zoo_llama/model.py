"""Llama: grouped-query attention and a SwiGLU MLP, each after an RMSNorm."""

from zoo_core.layers import Attention, Decoder, GatedMLP, Heads, PreNormLayer, RMSNorm
from zoo_core.plugin import Spec
from zoo_llama.config import LlamaConfig


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(LlamaConfig)
    width, bias = config.hidden_size, config.attention_bias
    layer = PreNormLayer(
        RMSNorm(width, config.rms_norm_eps, spec),
        Attention(width, Heads.of(config), spec, config.rope, bias=bias, output_bias=bias),
        GatedMLP(
            width,
            config.intermediate_size,
            spec,
            bias=config.mlp_bias,
            activation=config.hidden_act,
        ),
    )
    return Decoder(config, spec, [layer] * config.num_hidden_layers)
