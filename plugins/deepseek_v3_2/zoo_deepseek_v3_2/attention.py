"""DeepSeek sparse attention: latent attention over the positions that an indexer selects."""

from typing import Any

import torch
from torch import Tensor

from zoo_core.layers import (
    ColumnParallelLinear,
    Linear,
    Module,
    RowParallelLinear,
    TopKeys,
    cache,
    weight,
)
from zoo_core.ops.linear import grouped_linear
from zoo_core.ops.rope import pairs_to_halves, rope_angles
from zoo_core.ops.selection import attention_tile
from zoo_core.plugin import Spec, Stored, matrix, scale
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.kernels import indexer, mla


class LightningIndexer(Module):
    """Whole on every rank, and never in INT8: a small error here changes the selection."""

    def __init__(self, c: DeepseekV32Config, spec: Spec) -> None:
        self.rope, heads, dim = c.rope, c.index_n_heads, c.index_head_dim
        exact: dict[str, Any] = {"w8a8": False, "storage": "fp8"}
        self.index_q_proj = Linear(c.q_lora_rank, heads * dim, spec, **exact).stored_as("wq_b")
        self.index_k_proj = Linear(c.hidden_size, dim, spec, **exact).stored_as("wk")
        self.k_norm = weight({"k_norm.weight": scale(dim)})
        self.k_bias = weight({"k_norm.bias": Stored(shape=(dim,), std=0.3)})
        head_proj = Linear(c.hidden_size, heads, spec, w8a8=False)
        self.index_head_proj = head_proj.stored_as("weights_proj")
        self.keys = cache(dim, spec.dtype)
        self.index_keys = indexer.index_keys(c, spec.dtype)
        self.index_queries = indexer.index_queries(c, spec.dtype)
        self.top_keys = TopKeys(heads, dim, c.index_topk, spec.dtype)

    def forward(self, x: Tensor, q_latent: Tensor) -> Tensor:
        """The positions that each token attends to."""
        angles, slots = rope_angles(self.rope, self.step), self.step.slot_mapping
        keys = self.index_k_proj(x)
        self.index_keys(keys, self.k_norm, self.k_bias, angles[:, 0], slots, self.keys)
        queries = self.index_q_proj(q_latent).view(len(x), -1, keys.shape[1])
        return self.top_keys(
            self.index_queries(queries, angles), self.index_head_proj(x), self.keys
        )


class SparseLatentAttention(Module):
    """Multi-head latent attention (MLA), with `kv_b_proj` absorbed into the queries and output."""

    stored_order = ("q_a_proj", "q_a_layernorm", "q_b_proj")

    def __init__(self, c: DeepseekV32Config, spec: Spec) -> None:
        heads, nope, rope, dtype = (
            c.num_attention_heads,
            c.qk_nope_head_dim,
            c.qk_rope_head_dim,
            spec.dtype,
        )
        self.config, own_heads = c, spec.ranks.part(heads, "num_attention_heads")

        # The model's RoPE is interleaved. With the same reordering in queries and keys, rotating
        # halves gives the same scores, and needs no gather.
        def latents(q: Tensor, kv: Tensor) -> Tensor:
            return pairs_to_halves(torch.cat([q, kv]), 0, rope)

        def queries(whole: Tensor) -> Tensor:
            return pairs_to_halves(whole.view(heads, nope + rope, -1), 1, rope).flatten(0, 1)

        def key_and_value(whole: Tensor) -> tuple[Tensor, Tensor]:
            own = spec.ranks.shard(whole.view(heads, -1, c.kv_lora_rank))
            return own[:, :nope].mT.flatten(0, 1), own[:, nope:].flatten(0, 1)

        down = {"q_a_proj": c.q_lora_rank, "kv_a_proj_with_mqa": c.kv_lora_rank + rope}
        self.mla_down = Linear(
            c.hidden_size,
            sum(down.values()),
            spec,
            bias=c.attention_bias,
            stored=down,
            prepare=latents,
        )
        self.q_norm = weight({"q_a_layernorm.weight": scale(c.q_lora_rank)})
        q_up = ColumnParallelLinear(c.q_lora_rank, heads * (nope + rope), spec, prepare=queries)
        self.q_up = q_up.stored_as("q_b_proj")
        self.kv_norm = weight({"kv_a_layernorm.weight": scale(c.kv_lora_rank)})
        kv_up = matrix(heads * (nope + c.v_head_dim), c.kv_lora_rank, "fp8")
        self.kv_up = weight({"kv_b_proj.weight": kv_up}, dtype, key_and_value)
        self.o_proj = RowParallelLinear(
            heads * c.v_head_dim, c.hidden_size, spec, bias=c.attention_bias, residual=True
        )
        self.indexer = LightningIndexer(c, spec)
        self.latents = cache(c.kv_lora_rank + rope, dtype)
        self.mla_latents = mla.mla_latents(c, dtype)
        self.mla_queries = mla.mla_queries(c, own_heads, dtype)
        self.sparse_attention = mla.sparse_attention(c, own_heads, dtype)
        self.value_up = grouped_linear(own_heads, c.kv_lora_rank, c.v_head_dim, dtype)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        step, latents, (key_up, value_up) = self.step, self.latents, self.kv_up
        angles, norms = rope_angles(self.config.rope, step)[:, 0], (self.q_norm, self.kv_norm)
        q_latent = self.mla_latents(self.mla_down(x), *norms, angles, step.slot_mapping, latents)
        queries = self.mla_queries(self.q_up(q_latent), key_up, angles).view(-1, latents.shape[1])
        selected = self.indexer(x, q_latent)
        paged = latents, step.block_table, step.visible_keys()
        top_k = self.config.index_topk
        tile = step.derived(("tile", top_k), lambda: attention_tile(top_k, step.context))
        mixed = self.sparse_attention(queries, *paged, selected, tile=tile)
        return self.o_proj(self.value_up(mixed.view(len(x), -1), value_up), residual)
