"""The compressors, and the indexer that selects among their entries."""

from collections.abc import Callable

import torch
from torch import Tensor

from zoo_core.layers import Linear, Module, TopKeys, cache, weight
from zoo_core.ops.kv_cache import store_rows
from zoo_core.ops.rope import pairs_to_halves, rope_angles, rope_table
from zoo_core.plugin import Spec, Stored, scale
from zoo_deepseek_v4.config import FP8, SPARSE, Attention, DeepseekV4Config
from zoo_deepseek_v4.kernels.compress import compress
from zoo_deepseek_v4.kernels.rope import query_rope
from zoo_deepseek_v4.rings import GroupRing


def half_split(c: DeepseekV4Config, dim: int) -> Callable[..., Tensor]:
    """Reorders the heads of `dim` entries along an axis of some weights, which it stacks.

    The model's RoPE is interleaved. The same reordering on every side of a head lets the kernels
    rotate halves, which needs no gather.
    """

    def reorder(*parts: Tensor, axis: int = 0) -> Tensor:
        by_head = torch.unflatten(torch.cat(parts), axis, (-1, dim))
        return pairs_to_halves(by_head, axis + 1, c.qk_rope_head_dim).flatten(axis, axis + 1)

    return reorder


class Compressor(Module):
    """Keeps the open group's values and gates in a ring, and finished entries in pages."""

    names_kernels = True

    def __init__(self, c: DeepseekV4Config, spec: Spec, kind: Attention, dim: int) -> None:
        self.rope, self.ring = c.rope(kind), GroupRing(c.compress_rates[kind], kind == SPARSE)
        ratio, width, halves = self.ring.ratio, dim * (1 + self.ring.overlap), half_split(c, dim)
        both = {"wkv": width, "wgate": width}
        self.proj = Linear(c.hidden_size, 2 * width, spec, stored=both, prepare=halves, w8a8=False)
        ape = Stored(shape=(ratio, width), stress=(100.0, 40.0))  # would overflow a plain exp
        self.ape = weight(ape, prepare=lambda bias: halves(bias, axis=1))
        self.norm = weight({"norm.weight": scale(dim)}, prepare=lambda w: halves(w)[None])
        self.open_groups = cache(2 * width, torch.float32, rows_per_sequence=self.ring.rows)
        self.entries = cache(dim, spec.dtype, tokens_per_row=ratio)
        self.store = store_rows(2 * width, torch.float32)
        self.compress = compress(c, dim, ratio, self.ring.overlap, spec.dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Add the entries that the step completes. Returns the paged cache."""
        step, projected = self.step, self.proj(x)
        for moves, groups, firsts in step.derived(self.ring, lambda: self.ring.plan(step)):
            self.store(projected, moves, self.open_groups)
            if len(groups):
                angles = rope_table(self.rope, step)[firsts, 0]
                self.compress(self.open_groups, groups, self.ape, self.norm, angles, self.entries)
        return self.entries


class LightningIndexer(Module):
    def __init__(self, c: DeepseekV4Config, spec: Spec) -> None:
        self.rope, self.heads, dim = c.rope(SPARSE), c.index_n_heads, c.index_head_dim
        self.index_q_proj = Linear(
            c.q_lora_rank,
            self.heads * dim,
            spec,
            prepare=half_split(c, dim),
            w8a8=False,
            storage=FP8,
        ).stored_as("wq_b")
        head_proj = Linear(c.hidden_size, self.heads, spec, w8a8=False)
        self.index_head_proj = head_proj.stored_as("weights_proj")
        self.index = Compressor(c, spec, SPARSE, dim).stored_as("compressor")
        self.index_queries = query_rope(self.heads, dim, c.qk_rope_head_dim, None, spec.dtype)
        self.top_keys = TopKeys(self.heads, dim, c.index_topk, spec.dtype, c.compress_rates[SPARSE])

    def forward(self, x: Tensor, q_latent: Tensor) -> Tensor:
        """The entries that each token attends to, best first."""
        keys, queries = self.index(x), self.index_q_proj(q_latent).view(len(x), self.heads, -1)
        queries = self.index_queries(queries, rope_angles(self.rope, self.step))
        return self.top_keys(queries, self.index_head_proj(x), keys)
