"""Qwen3.5: gated delta nets, gated full attention in every few layers, and an MLP or experts."""

import torch
from torch import Tensor

from zoo_core import layers
from zoo_core.layers import Decoder, Heads, PreNormLayer
from zoo_core.plugin import Part, Spec
from zoo_qwen3_5.config import Qwen35Config, Qwen35MoeConfig
from zoo_qwen3_5.delta_net import GatedDeltaNet
from zoo_qwen3_5.kernels.gates import output_gate
from zoo_qwen3_5.moe import MixtureOfExperts

_OFFSET = 1.0  # every norm but the delta net's own multiplies by 1 + weight


class GatedAttention(layers.Attention):
    """Attention with a gate on its output. `q_proj` holds each head's queries, then its gates."""

    def __init__(self, config: Qwen35Config, spec: Spec) -> None:
        width, heads, eps = config.hidden_size, Heads.of(config), config.rms_norm_eps
        bias = config.attention_bias
        super().__init__(
            width, heads, spec, config.rope, output_bias=bias, norm_eps=eps, norm_offset=_OFFSET
        )
        size, kv = heads.query * heads.dim, heads.kv * heads.dim

        def half(both: Tensor, which: int) -> Tensor:
            return both.view(heads.query, 2, heads.dim, -1)[:, which].flatten(0, 1)

        stored = {"q_proj": 2 * size, "k_proj": kv, "v_proj": kv}
        self.qkv_proj = layers.QKVLinear(
            width,
            heads,
            spec,
            bias=bias,
            stored=stored,
            prepare=lambda q, k, v: torch.cat([half(q, 0), k, v]),
        )
        self.gate_proj = layers.ColumnParallelLinear(
            width, size, spec, bias=bias, stored={"q_proj": 2 * size}, prepare=lambda q: half(q, 1)
        )
        self.output_gate = output_gate(size // spec.ranks.count, spec.dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        qkv = self.qkv_proj(x)
        heads = self.attention(*self.rope(qkv), qkv)
        return self.o_proj(self.output_gate(heads, self.gate_proj(x)), residual)


def decoder(spec: Spec) -> Decoder:
    config: Qwen35Config
    mlp: layers.Module
    if "moe" in spec.config["model_type"]:
        config = spec.parse(Qwen35MoeConfig)
        mlp = MixtureOfExperts(config, spec)
    else:
        config = spec.parse(Qwen35Config)
        mlp = layers.GatedMLP(config.hidden_size, config.intermediate_size, spec)
    norm = layers.RMSNorm(config.hidden_size, config.rms_norm_eps, spec, offset=_OFFSET)
    full = PreNormLayer(norm, GatedAttention(config, spec), mlp, "full attention")
    names = "input_layernorm", "linear_attn", "post_attention_layernorm", "mlp"
    linear = PreNormLayer(norm, GatedDeltaNet(config, spec), mlp, "delta net", names)
    mtp: dict[Part, layers.Module] = {
        "draft": layers.MTPInput(
            config,
            spec,
            layers.Embedding(config, spec),
            enorm="mtp.pre_fc_norm_embedding",
            hnorm="mtp.pre_fc_norm_hidden",
            projection="mtp.fc",
            offset=_OFFSET,
        ),
        "draft_head": layers.Head(config, spec, norm.stored_as("mtp.norm")),
        config.num_hidden_layers: full.stored_as("mtp.layers.0"),
    }
    can_draft = config.mtp_num_hidden_layers and not config.mtp_use_dedicated_embeddings
    return Decoder(
        config,
        spec,
        [full if config.is_full(n) else linear for n in range(config.num_hidden_layers)],
        head=layers.Head(config, spec, norm.stored_as("model.norm")),
        alias=lambda name: name.replace("model.", "model.language_model.", 1),
        mtp=mtp if can_draft else None,
        skip=("model.visual.", "mtp."),
    )
