"""The three kinds of attention: a window alone, or with selected entries, or with all of them."""

import sys
from typing import TypeAlias

from torch import Tensor

from zoo_core.layers import ColumnParallelLinear, Linear, Module, RowParallelLinear, cache, weight
from zoo_core.ops.kv_cache import store_rows
from zoo_core.ops.linear import grouped_linear
from zoo_core.ops.norm import rms_norm
from zoo_core.ops.rope import inverse_rope_angles, rope_angles
from zoo_core.ops.selection import gather_tile
from zoo_core.ops.tiles import round_up
from zoo_core.plugin import Kernel, Spec, Stored, matrix, scale
from zoo_deepseek_v4.compressor import Compressor, LightningIndexer, half_split
from zoo_deepseek_v4.config import FP8, HEAVY, SLIDING, SPARSE, DeepseekV4Config
from zoo_deepseek_v4.kernels.attention import compressed_attention, window_attention
from zoo_deepseek_v4.kernels.rope import key_rope, query_rope
from zoo_deepseek_v4.rings import WindowRing

_HEAVY_TILE = 64  # entries: 8,192 tokens at the published ratio
Beyond: TypeAlias = tuple[Kernel, int, int, list[Tensor]]
"""The kernel, the tokens in an entry, the most entries to see, and the entries' inputs."""


class WindowedAttention(Module):
    """What the kinds share: low-rank queries, one row a token as key and value, grouped outputs."""

    name, layer_type = "window", SLIDING

    def __init__(self, c: DeepseekV4Config, spec: Spec) -> None:
        width, dim, dtype, shard = c.hidden_size, c.head_dim, spec.dtype, spec.ranks.shard
        size, ranks, halves = (
            c.num_attention_heads * dim,
            c.o_groups * c.o_lora_rank,
            half_split(c, dim),
        )
        groups = spec.ranks.part_or_copy(c.o_groups, "o_groups")
        # Ranks that keep copies of one group's heads each make a part of its outputs.
        group_outputs = spec.ranks.part(ranks, "o_groups times o_lora_rank") // groups
        self.heads = groups * c.num_attention_heads // c.o_groups
        self.rope, self.ring = c.rope(self.layer_type), WindowRing(c.sliding_window)
        self.q_down = Linear(width, c.q_lora_rank, spec, storage=FP8).stored_as("wq_a")
        self.q_up = ColumnParallelLinear(
            c.q_lora_rank, size, spec, sections=[(size, c.o_groups)], prepare=halves, storage=FP8
        ).stored_as("wq_b")
        self.kv_proj = Linear(width, dim, spec, prepare=halves, storage=FP8).stored_as("wkv")
        wo_a = {"wo_a.weight": matrix(ranks, size // c.o_groups, FP8)}
        self.wo_a = weight(wo_a, dtype, lambda whole: halves(shard(whole), axis=1))
        self.o_up = RowParallelLinear(ranks, width, spec, storage=FP8).stored_as("wo_b")
        self.q_weight = weight({"q_norm.weight": scale(c.q_lora_rank)})
        self.kv_weight = weight({"kv_norm.weight": scale(dim)}, prepare=lambda w: halves(w)[None])
        sinks = Stored(shape=(c.num_attention_heads,))
        self.attn_sink = weight(sinks, prepare=lambda s: shard(s, parts=c.o_groups)[:, None])
        self.window = cache(dim, dtype, rows_per_sequence=self.ring.rows)
        self.q_norm = rms_norm(c.q_lora_rank, c.rms_norm_eps, dtype)
        self.queries = query_rope(self.heads, dim, c.qk_rope_head_dim, c.rms_norm_eps, dtype)
        self.keys = key_rope(dim, c.qk_rope_head_dim, c.rms_norm_eps, dtype)
        self.window_store = store_rows(dim, dtype)
        self.o_down = grouped_linear(groups, size // c.o_groups, group_outputs, dtype)

    def beyond_the_window(self, x: Tensor, q_latent: Tensor) -> Beyond:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        step, ring = self.step, self.ring
        angles, back = rope_angles(self.rope, step), inverse_rope_angles(self.rope, step)[:, 0]
        q_latent = self.q_norm(self.q_down(x), self.q_weight)
        queries = self.queries(self.q_up(q_latent).view(len(x), self.heads, -1), angles)
        queries, keys = (
            queries.flatten(0, 1),
            self.keys(self.kv_proj(x), self.kv_weight, angles[:, 0]),
        )
        attend, ratio, most, entries = self.beyond_the_window(x, q_latent)
        out = self.launch.blank(queries.shape, queries.dtype)
        for moves, tokens in step.derived(
            (ring, ratio, most), lambda: ring.plan(step, ratio, most)
        ):
            self.window_store(keys, moves, self.window)
            attend(queries, self.window, tokens, self.attn_sink, back, *entries, out)
        return self.o_up(self.o_down(out.view(len(x), -1), self.wo_a))


class SlidingAttention(WindowedAttention):
    def __init__(self, c: DeepseekV4Config, spec: Spec) -> None:
        super().__init__(c, spec)
        self.window_attention = window_attention(c, self.heads, spec.dtype)

    def beyond_the_window(self, x: Tensor, q_latent: Tensor) -> Beyond:
        return self.window_attention, 1, 0, []


class CompressedSparseAttention(WindowedAttention):
    """CSA: the window, and the compressed entries that the indexer selects."""

    name, layer_type = "sparse", SPARSE

    def __init__(self, c: DeepseekV4Config, spec: Spec) -> None:
        super().__init__(c, spec)
        self.ratio, self.top_k = c.compress_rates[SPARSE], c.index_topk
        self.sparse = Compressor(c, spec, SPARSE, c.head_dim).stored_as("compressor")
        self.indexer = LightningIndexer(c, spec)
        tile = gather_tile(c.index_topk)
        self.sparse_attention = compressed_attention(c, self.heads, self.ratio, tile, spec.dtype)

    def beyond_the_window(self, x: Tensor, q_latent: Tensor) -> Beyond:
        entries = [self.sparse(x), self.step.block_table, self.indexer(x, q_latent)]
        return self.sparse_attention, self.ratio, self.top_k, entries


class HeavilyCompressedAttention(WindowedAttention):
    """HCA: the window, and every compressed entry."""

    name, layer_type = "heavy", HEAVY

    def __init__(self, c: DeepseekV4Config, spec: Spec) -> None:
        super().__init__(c, spec)
        self.ratio = ratio = c.compress_rates[HEAVY]
        self.heavy = Compressor(c, spec, HEAVY, c.head_dim).stored_as("compressor")
        self.heavy_attention = compressed_attention(c, self.heads, ratio, _HEAVY_TILE, spec.dtype)

    def beyond_the_window(self, x: Tensor, q_latent: Tensor) -> Beyond:
        every = self.step.derived(("every entry", self.ratio), self._every_entry)
        entries = [self.heavy(x), self.step.block_table, every]
        return self.heavy_attention, self.ratio, sys.maxsize, entries

    def _every_entry(self) -> Tensor:
        """Each token's visible entries in order, padded to whole tiles with its last."""
        last = (self.step.visible_keys(self.ratio)[:, 1:] - 1).clamp(min=0)
        count = round_up(self.step.context // self.ratio + 1, _HEAVY_TILE)
        return self.step.table(range(count)).minimum(last)
