"""A plugin for Gemma 2, which has most of what the layers offer and no listed model uses."""

from typing import Literal

from zoo_core import Family, FamilyHooks, layers
from zoo_core.plugin import GroupedQueryConfig
from zoo_core.reference import StoredTensors, pre_norm_reference, streamed_model

hooks = FamilyHooks(
    Family(model_types=["gemma2"], supports=["w8a8", "tensor-parallel"]),
    model=f"{__name__}:decoder",
    reference=f"{__name__}:reference",
)


class Config(GroupedQueryConfig, frozen=True):
    reads_attention_bias = True

    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    tie_word_embeddings: bool = True
    layer_types: tuple[str, ...]
    sliding_window: int
    query_pre_attn_scalar: int
    attn_logit_softcapping: float
    final_logit_softcapping: float


class SandwichLayer(layers.Layer):
    def __init__(self, c, spec, kind):
        width, self.kind = c.hidden_size, kind
        norm = layers.RMSNorm(width, c.rms_norm_eps, spec, offset=1.0)
        self.input_layernorm = self.pre_feedforward_layernorm = norm
        after = layers.PostRMSNorm(width, c.rms_norm_eps, offset=1.0)
        self.post_attention_layernorm = self.post_feedforward_layernorm = after
        self.self_attn = layers.Attention(
            width,
            layers.Heads.of(c),
            spec,
            c.rope,
            bias=c.attention_bias,
            output_bias=c.attention_bias,
            residual=False,
            scale=c.query_pre_attn_scalar**-0.5,
            softcap=c.attn_logit_softcapping,
            window=c.sliding_window if kind == "sliding_attention" else None,
        )
        self.mlp = layers.GatedMLP(
            width, c.intermediate_size, spec, residual=False, activation=c.hidden_activation
        )

    def attend(self, hidden):
        return self.post_attention_layernorm(self.self_attn(self.input_layernorm(hidden)), hidden)

    def feed_forward(self, hidden):
        branch = self.mlp(self.pre_feedforward_layernorm(hidden))
        return self.post_feedforward_layernorm(branch, hidden)


def decoder(spec):
    c = spec.parse(Config)
    norm = layers.RMSNorm(c.hidden_size, c.rms_norm_eps, spec, offset=1.0).stored_as("model.norm")
    return layers.Decoder(
        c,
        spec,
        [SandwichLayer(c, spec, kind) for kind in c.layer_types],
        layers.Embedding(c, spec, scale=c.hidden_size**0.5),
        layers.Head(c, spec, norm, softcap=c.final_logit_softcapping),
    )


def reference(folder, sequences, layers, int8):
    return pre_norm_reference(streamed_model(StoredTensors(folder), layers, int8), sequences)
