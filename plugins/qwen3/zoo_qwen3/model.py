"""Qwen3: grouped-query attention with a norm on each query and key head, then an MLP or experts.

Each `__init__` declares weights, caches and kernels, under the checkpoint's names. In `forward`
those attributes are tensors, and functions that launch kernels.
"""

from functools import cache, partial

from torch import Tensor

from zoo_core.layers import (
    Decoder,
    GatedMLP,
    Heads,
    Layer,
    Module,
    PagedAttention,
    QKVLinear,
    RMSNorm,
    RoutedExperts,
    RowParallelLinear,
    SoftmaxRouter,
    if_stored,
    weight,
)
from zoo_core.ops.rope import rope_angles
from zoo_core.plugin import Rope, Spec, Stored, scale
from zoo_qwen3.config import LayerType, Qwen3Config, Qwen3MoeConfig
from zoo_qwen3.kernels.qk_norm_rope import qk_norm_rope


def _for_each_head(name: str, stored: Stored, heads: int) -> Tensor:
    """It is repeated, because an op can broadcast along only one axis."""

    def repeated(one: Tensor) -> Tensor:
        return one.expand(1, heads, -1)

    return weight({name: stored}, prepare=repeated)


class Qwen3Attention(Module):
    def __init__(self, config: Qwen3Config, spec: Spec, layer_type: LayerType) -> None:
        width, heads, bias = config.hidden_size, Heads.of(config), config.attention_bias
        own = heads.shard(spec)  # this rank's
        self.rope = Rope(heads.dim, config.rope_settings(layer_type))
        self.qkv_proj = QKVLinear(width, heads, spec, bias=bias)
        self.o_proj = RowParallelLinear(
            heads.query * heads.dim, width, spec, bias=bias, residual=True
        )
        self.q_norm = _for_each_head("q_norm.weight", scale(own.dim), own.query)
        self.k_norm = _for_each_head("k_norm.weight", scale(own.dim), own.kv)
        # Some checkpoints give both norms a bias.
        shift = Stored(shape=(own.dim,), std=0.3)
        self.q_bias = if_stored("q_norm.bias", _for_each_head("q_norm.bias", shift, own.query))
        self.k_bias = if_stored("q_norm.bias", _for_each_head("k_norm.bias", shift, own.kv))
        kernel = partial(qk_norm_rope, own.query, own.kv, own.dim, config.rms_norm_eps, spec.dtype)
        self.qk_norm_rope = if_stored("q_norm.bias", kernel(bias=True), kernel())
        self.attention = PagedAttention(heads, spec, window=config.window(layer_type))

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        qkv = self.qkv_proj(x)
        norms = self.q_norm, self.k_norm, self.q_bias, self.k_bias
        q, k = self.qk_norm_rope(qkv, *norms, rope_angles(self.rope, self.step))
        return self.o_proj(self.attention(q, k, qkv), residual)


class Qwen3MoE(Module):
    def __init__(self, config: Qwen3MoeConfig, spec: Spec) -> None:
        width, count, chosen = config.hidden_size, config.num_experts, config.num_experts_per_tok
        self.gate = SoftmaxRouter(width, count, chosen, spec, normalize=config.norm_topk_prob)
        inner = config.moe_intermediate_size
        self.experts = RoutedExperts(width, inner, count, chosen, spec, residual=True)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.experts(x, residual, *self.gate(x))


class Qwen3Layer(Layer):
    def __init__(self, config: Qwen3Config, spec: Spec, layer_type: LayerType, moe: bool) -> None:
        width, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = RMSNorm(width, eps, spec)
        self.self_attn = Qwen3Attention(config, spec, layer_type)
        self.post_attention_layernorm = RMSNorm(width, eps, spec)
        self.mlp: Qwen3MoE | GatedMLP
        if moe and isinstance(config, Qwen3MoeConfig):
            self.mlp = Qwen3MoE(config, spec)
        else:
            self.mlp = GatedMLP(width, config.intermediate_size, spec, activation=config.hidden_act)
        self.kind = ("moe" if moe else "decoder") + "/window" * bool(config.window(layer_type))

    def attend(self, hidden: Tensor) -> Tensor:
        return self.self_attn(self.input_layernorm(hidden), residual=hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.mlp(self.post_attention_layernorm(hidden), residual=hidden)


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(Qwen3MoeConfig if spec.config["model_type"] == "qwen3_moe" else Qwen3Config)
    layer = cache(lambda layer_type, moe: Qwen3Layer(config, spec, layer_type, moe))
    numbers = range(config.num_hidden_layers)
    return Decoder(
        config, spec, [layer(config.layer_type(n), config.has_experts(n)) for n in numbers]
    )
