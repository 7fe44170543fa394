"""Qwen3: grouped-query attention with a norm on each query and key head, then an MLP or experts.

Each `__init__` declares weights, caches and kernels, under the checkpoint's names. In `forward`
those attributes are tensors, and functions that launch kernels.
"""

from functools import cache
from typing import Any, Self

from torch import Tensor

from zoo_core.layers import (
    Decoder,
    Heads,
    Layer,
    Module,
    PagedAttention,
    QKVLinear,
    RMSNorm,
    RoutedExperts,
    RowParallelLinear,
    SoftmaxRouter,
    SwiGLU,
    weight,
)
from zoo_core.ops.rope import rope_angles
from zoo_core.plugin import Rope, Spec, Stored, StoredTypes, scale
from zoo_qwen3.config import LayerType, Qwen3Config, Qwen3MoeConfig
from zoo_qwen3.kernels.qk_norm_rope import qk_norm_rope


def _for_each_head(name: str, stored: Stored, heads: int) -> Any:
    """It is repeated, because an op can broadcast along only one axis."""
    return weight({name: stored}, prepare=lambda one: one.expand(1, heads, -1))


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
        self.q_bias = self.k_bias = None
        self.sizes = own.query, own.kv, own.dim, config.rms_norm_eps, spec.dtype
        self.qk_norm_rope = qk_norm_rope(*self.sizes)
        self.attention = PagedAttention(heads, spec, window=config.window(layer_type))

    def typed(self, types: StoredTypes, prefix: str) -> Self:
        """ModelSlim's recipes for Qwen3 give every norm a bias."""
        own, (queries, keys, dim, *_) = super().typed(types, prefix), self.sizes
        if all(types.has_bias(f"{prefix}.{side}_norm.weight") for side in "qk"):
            own.q_bias = _for_each_head("q_norm.bias", Stored(shape=(dim,), std=0.3), queries)
            own.k_bias = _for_each_head("k_norm.bias", Stored(shape=(dim,), std=0.3), keys)
            own.qk_norm_rope = qk_norm_rope(*self.sizes, bias=True)
        return own

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        qkv = self.qkv_proj(x)
        norms = self.q_norm, self.k_norm, self.q_bias, self.k_bias
        q, k = self.qk_norm_rope(qkv, *norms, rope_angles(self.rope, self.step))
        return self.o_proj(self.attention(q, k, qkv), residual)


class Qwen3MLP(Module):
    names_kernels = True  # mlp_swiglu and mlp_down

    def __init__(self, config: Qwen3Config, spec: Spec) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.swiglu = SwiGLU(width, inner, spec, activation=config.hidden_act)
        self.down = RowParallelLinear(inner, width, spec, residual=True).stored_as("down_proj")

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        return self.down(self.swiglu(x), residual)


class Qwen3MoE(Module):
    def __init__(self, config: Qwen3MoeConfig, spec: Spec) -> None:
        width, count, chosen = config.hidden_size, config.num_experts, config.num_experts_per_tok
        self.ranks = spec.ranks
        self.gate = SoftmaxRouter(width, count, chosen, spec, normalize=config.norm_topk_prob)
        self.experts = RoutedExperts(width, config.moe_intermediate_size, count, chosen, spec)

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        return self.experts(x, self.ranks.on_first(residual), *self.gate(x))


class Qwen3Layer(Layer):
    def __init__(self, config: Any, spec: Spec, layer_type: LayerType, experts: bool) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, spec)
        self.self_attn = Qwen3Attention(config, spec, layer_type)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, spec)
        self.mlp = Qwen3MoE(config, spec) if experts else Qwen3MLP(config, spec)
        self.kind = ("moe" if experts else "decoder") + "/window" * bool(config.window(layer_type))

    def attend(self, hidden: Tensor) -> Any:
        return self.self_attn(self.input_layernorm(hidden), residual=hidden)

    def feed_forward(self, hidden: Tensor) -> Any:
        return self.mlp(self.post_attention_layernorm(hidden), residual=hidden)


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(Qwen3MoeConfig if spec.config["model_type"] == "qwen3_moe" else Qwen3Config)
    layer = cache(lambda layer_type, experts: Qwen3Layer(config, spec, layer_type, experts))
    numbers = range(config.num_hidden_layers)
    return Decoder(
        config, spec, [layer(config.layer_type(n), config.has_experts(n)) for n in numbers]
    )
