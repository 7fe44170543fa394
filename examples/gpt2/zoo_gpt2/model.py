from typing import Any

from torch import Tensor

from zoo_core import layers
from zoo_core.plugin import Spec, Stored
from zoo_gpt2.config import GPT2Config

CONV1D: dict[str, Any] = {"bias": True, "transposed": True}  # how GPT-2 stores a projection


class GPT2Attention(layers.Module):
    def __init__(self, config: GPT2Config, spec: Spec) -> None:
        width, count = config.hidden_size, config.num_attention_heads
        heads, limit = layers.Heads(count, count, width // count), config.max_position_embeddings
        self.c_attn = layers.QKVLinear(width, heads, spec, fused=True, **CONV1D)
        self.split = layers.QKRope(heads, spec, rope=None)
        self.attention = layers.PagedAttention(heads, spec)
        self.c_proj = layers.RowParallelLinear(width, width, spec, residual=True, **CONV1D)
        self.bias = Stored(shape=(1, 1, limit, limit), optional=True)  # a causal mask, unused

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        qkv = self.c_attn(x)
        queries, keys = self.split(qkv)
        return self.c_proj(self.attention(queries, keys, qkv), residual)


class GPT2MLP(layers.Module):
    names_kernels = True  # mlp_c_proj, since the attention has a c_proj too

    def __init__(self, config: GPT2Config, spec: Spec) -> None:
        width, inner = config.hidden_size, config.n_inner or 4 * config.hidden_size
        gelu = config.activation_function
        self.c_fc = layers.ColumnParallelLinear(width, inner, spec, activation=gelu, **CONV1D)
        self.c_proj = layers.RowParallelLinear(inner, width, spec, residual=True, **CONV1D)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.c_proj(self.c_fc(x), residual)


def decoder(spec: Spec) -> layers.Decoder:
    config = spec.parse(GPT2Config)
    norm = layers.LayerNorm(config.hidden_size, config.layer_norm_epsilon, spec)
    attention, mlp = GPT2Attention(config, spec), GPT2MLP(config, spec)
    layer = layers.PreNormLayer(norm, attention, mlp, names=("ln_1", "attn", "ln_2", "mlp"))
    return layers.Decoder(
        config,
        spec,
        [layer] * config.num_hidden_layers,
        embedding=layers.Embedding(config, spec, "wte", positions="wpe"),
        head=layers.Head(config, spec, norm.stored_as("ln_f"), tied_to="wte"),
        prefix="h",
        alias=lambda name: f"transformer.{name}",  # as save_pretrained writes them
    )
