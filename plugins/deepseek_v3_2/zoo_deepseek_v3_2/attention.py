"""Multi-head latent attention (MLA): over every position, or over those that an indexer selects."""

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
from zoo_core.ops.attention import PREFILL_TOKENS, causal_mask
from zoo_core.ops.linear import grouped_linear
from zoo_core.ops.rope import pairs_to_halves, rope_angles
from zoo_core.ops.selection import attention_tile
from zoo_core.plugin import Spec, Stored, matrix, scale
from zoo_deepseek_v3_2.config import DeepseekConfig, DeepseekV3Config, DeepseekV32Config
from zoo_deepseek_v3_2.kernels import dense, indexer, mla

_LONGEST_DECODE = 2  # a token and its draft


class LatentAttention(Module):
    """MLA, with `kv_b_proj` absorbed into the queries and the output. A subclass writes `mix`."""

    stored_order = ("q_a_proj", "q_a_layernorm", "q_b_proj")

    def __init__(self, c: DeepseekConfig, spec: Spec, interleaved: bool = True) -> None:
        heads, nope, rope = c.num_attention_heads, c.qk_nope_head_dim, c.qk_rope_head_dim
        self.rope, self.heads = c.rope, spec.ranks.part(heads, "num_attention_heads")

        # With the same reordering in queries and keys, rotating halves gives the scores of an
        # interleaved RoPE, and needs no gather.
        def in_halves(rows: Tensor, axis: int) -> Tensor:
            return pairs_to_halves(rows, axis, rope) if interleaved else rows

        def queries(whole: Tensor) -> Tensor:
            return in_halves(whole.view(heads, nope + rope, -1), 1).flatten(0, 1)

        def key_and_value(whole: Tensor) -> tuple[Tensor, Tensor]:
            own = spec.ranks.shard(whole.view(heads, -1, c.kv_lora_rank))
            return own[:, :nope].mT.flatten(0, 1), own[:, nope:].flatten(0, 1)

        q_rank, dtype = c.q_lora_rank, spec.dtype
        down = {"q_a_proj": q_rank} if q_rank else {}
        down["kv_a_proj_with_mqa"] = c.kv_lora_rank + rope
        self.mla_down = Linear(
            c.hidden_size,
            sum(down.values()),
            spec,
            bias=c.attention_bias,
            stored=down,
            prepare=lambda *parts: in_halves(torch.cat(parts), 0),
        )
        self.q_norm = weight({"q_a_layernorm.weight": scale(q_rank)}) if q_rank else None
        q_sizes = q_rank or c.hidden_size, heads * (nope + rope)
        q_up = ColumnParallelLinear(*q_sizes, spec, prepare=queries)
        self.q_up = q_up.stored_as("q_b_proj" if q_rank else "q_proj")
        self.kv_norm = weight({"kv_a_layernorm.weight": scale(c.kv_lora_rank)})
        kv_up = matrix(heads * (nope + c.v_head_dim), c.kv_lora_rank, "fp8")
        self.kv_up = weight({"kv_b_proj.weight": kv_up}, dtype, key_and_value)
        self.o_proj = RowParallelLinear(
            heads * c.v_head_dim, c.hidden_size, spec, bias=c.attention_bias, residual=True
        )
        self.latents = cache(c.kv_lora_rank + rope, dtype)
        self.mla_latents = mla.mla_latents(c, dtype)
        self.mla_queries = mla.mla_queries(c, self.heads, dtype)
        self.value_up = grouped_linear(self.heads, c.kv_lora_rank, c.v_head_dim, dtype)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        step, (key_up, value_up) = self.step, self.kv_up
        angles, norms = rope_angles(self.rope, step)[:, 0], (self.q_norm, self.kv_norm)
        down = self.mla_down(x)
        q_latent = self.mla_latents(down, *norms, angles, step.slot_mapping, self.latents)
        q_latent = x if self.q_norm is None else q_latent
        mixed = self.mix(self.mla_queries(self.q_up(q_latent), key_up, angles), x, q_latent)
        return self.o_proj(self.value_up(mixed, value_up), residual)

    def mix(self, queries: Tensor, x: Tensor, q_latent: Tensor) -> Tensor:
        """Queries [tokens, heads * (rank + rope)] -> weighted latents [tokens, heads * rank]."""
        raise NotImplementedError


class DenseLatentAttention(LatentAttention):
    def __init__(self, c: DeepseekV3Config, spec: Spec) -> None:
        super().__init__(c, spec, c.rope_interleave)
        self.rank = c.kv_lora_rank
        self.mla_decode = dense.mla_decode(c, self.heads, spec.dtype)
        self.mla_prefill = dense.mla_prefill(c, self.heads, spec.dtype)

    def mix(self, queries: Tensor, x: Tensor, q_latent: Tensor) -> Tensor:
        step, width = self.step, self.latents.shape[1]
        out = self.launch.blank([len(queries), self.heads * self.rank], queries.dtype)
        # Prefill reads the cache once for each head, which pays only for many tokens.
        tokens, tiles = step.query_tiles(PREFILL_TOKENS, _LONGEST_DECODE)
        paged = self.latents, step.block_table
        if len(tiles):
            self.mla_prefill(queries, *paged, tiles, causal_mask(step.device), out)
        if len(tokens):
            self.mla_decode(queries.view(-1, width), *paged, tokens, out.view(-1, self.rank))
        return out


class SparseLatentAttention(LatentAttention):
    """DeepSeek sparse attention. `indexer` maps x and the query latents to the positions."""

    def __init__(self, c: DeepseekV32Config, spec: Spec, indexer: Module) -> None:
        super().__init__(c, spec)
        self.indexer, self.top_k = indexer, c.index_topk
        self.sparse_attention = mla.sparse_attention(c, self.heads, spec.dtype)

    def mix(self, queries: Tensor, x: Tensor, q_latent: Tensor) -> Tensor:
        step, latents, top_k = self.step, self.latents, self.top_k
        selected = self.indexer(x, q_latent)
        paged = latents, step.block_table, step.visible_keys()
        tile = step.derived(("tile", top_k), lambda: attention_tile(top_k, step.context))
        by_head = queries.view(-1, latents.shape[1])
        mixed: Tensor = self.sparse_attention(by_head, *paged, selected, tile=tile)
        return mixed.view(len(x), -1)


class LightningIndexer(Module):
    """Whole on every rank, and never in INT8: a small error here changes the selection.

    RoPE turns the halves of each head's first dimensions or, if `interleaved`, their pairs.
    """

    def __init__(self, c: DeepseekV32Config, spec: Spec, interleaved: bool = False) -> None:
        self.rope, heads, dim = c.rope, c.index_n_heads, c.index_head_dim
        turned = c.qk_rope_head_dim

        def in_halves(rows: Tensor) -> Tensor:
            if not interleaved:
                return rows
            first, rest = torch.split(
                rows.view(-1, dim, *rows.shape[1:]), [turned, dim - turned], 1
            )
            return torch.cat([pairs_to_halves(first, 1, turned), rest], 1).flatten(0, 1)

        def as_row(vector: Tensor) -> Tensor:
            return in_halves(vector)[None]

        exact: dict[str, Any] = {"w8a8": False, "storage": "fp8", "prepare": in_halves}
        self.index_q_proj = Linear(c.q_lora_rank, heads * dim, spec, **exact).stored_as("wq_b")
        self.index_k_proj = Linear(c.hidden_size, dim, spec, **exact).stored_as("wk")
        self.k_norm = weight({"k_norm.weight": scale(dim)}, prepare=as_row)
        self.k_bias = weight({"k_norm.bias": Stored(shape=(dim,), std=0.3)}, prepare=as_row)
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
