"""Qwen3: grouped-query attention with a norm on each query and key head, and a SwiGLU MLP.

Each `__init__` declares weights, caches and kernels, under the checkpoint's names. In `forward`
those attributes are tensors, and functions that launch kernels.
"""

from typing import Any

from torch import Tensor

from zoo_core.layers import (
    Decoder,
    Heads,
    Layer,
    Module,
    PagedAttention,
    QKVLinear,
    RMSNorm,
    RowParallelLinear,
    SwiGLU,
    weight,
)
from zoo_core.ops.rope import rope_angles
from zoo_core.plugin import Spec, scale
from zoo_qwen3.config import Qwen3Config
from zoo_qwen3.kernels.qk_norm_rope import qk_norm_rope


def _head_norm(name: str, heads: int, dim: int) -> Any:
    """A copy of the weight for each head, because an op can broadcast along only one axis."""
    return weight({f"{name}.weight": scale(dim)}, prepare=lambda w: w.expand(1, heads, dim))


class Qwen3Attention(Module):
    def __init__(self, config: Qwen3Config, spec: Spec) -> None:
        width, heads = config.hidden_size, Heads.of(config)
        own = heads.shard(spec)  # this rank's
        self.rope = config.rope
        self.qkv_proj = QKVLinear(width, heads, spec)
        self.o_proj = RowParallelLinear(heads.query * heads.dim, width, spec, residual=True)
        self.q_norm = _head_norm("q_norm", own.query, own.dim)
        self.k_norm = _head_norm("k_norm", own.kv, own.dim)
        self.qk_norm_rope = qk_norm_rope(
            own.query, own.kv, own.dim, config.rms_norm_eps, spec.dtype
        )
        self.attention = PagedAttention(heads, spec)

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        qkv = self.qkv_proj(x)
        q, k = self.qk_norm_rope(qkv, self.q_norm, self.k_norm, rope_angles(self.rope, self.step))
        return self.o_proj(self.attention(q, k, qkv), residual)


class Qwen3MLP(Module):
    names_kernels = True  # mlp_swiglu and mlp_down

    def __init__(self, config: Qwen3Config, spec: Spec) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        self.swiglu = SwiGLU(width, inner, spec, names=("gate_proj", "up_proj"))
        self.down = RowParallelLinear(inner, width, spec, residual=True).stored_as("down_proj")

    def forward(self, x: Tensor, residual: Tensor) -> Any:
        return self.down(self.swiglu(x), residual)


class Qwen3Layer(Layer):
    def __init__(self, config: Qwen3Config, spec: Spec) -> None:
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, spec)
        self.self_attn = Qwen3Attention(config, spec)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps, spec)
        self.mlp = Qwen3MLP(config, spec)

    def attend(self, hidden: Tensor) -> Any:
        return self.self_attn(self.input_layernorm(hidden), residual=hidden)

    def feed_forward(self, hidden: Tensor) -> Any:
        return self.mlp(self.post_attention_layernorm(hidden), residual=hidden)


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(Qwen3Config)
    return Decoder(config, spec, [Qwen3Layer(config, spec)] * config.num_hidden_layers)
