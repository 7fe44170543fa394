"""Causal grouped-query attention, and the parts that it is made of."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from zoo_core.layers.declarations import cache, weight
from zoo_core.layers.linear import ColumnParallelLinear, RowParallelLinear
from zoo_core.layers.module import InlineModule, Module
from zoo_core.layers.norm import offset_scale
from zoo_core.ops.attention import (
    PREFILL_TOKENS,
    Softmax,
    causal_mask,
    decode_attention,
    prefill_attention,
)
from zoo_core.ops.qkv import qk_rope, write_cache
from zoo_core.ops.rope import rope_angles
from zoo_core.plugin import PAGE_SIZE, GroupedQueryConfig, Rope, Spec, Step, Stored
from zoo_core.plugin.step import pages_for

_WAVE = 512  # the most tokens that enter a window's ring before attention has run on them


@dataclass(frozen=True)
class Heads:
    """How many query heads and key-value heads there are, and the size of each."""

    query: int
    kv: int
    dim: int

    @classmethod
    def of(cls, config: GroupedQueryConfig) -> Self:
        """The heads that a config gives."""
        return cls(config.num_attention_heads, config.kv_heads, config.head_size)

    def shard(self, spec: Spec) -> Self:
        """This rank's heads. Ranks that outnumber the key-value heads keep copies of one."""
        query = spec.ranks.part(self.query, "num_attention_heads")
        kv = spec.ranks.part_or_copy(self.kv, "num_key_value_heads")
        return replace(self, query=query, kv=kv)


class QKVLinear(ColumnParallelLinear):
    """x -> [tokens, query + 2 * kv, dim]: this rank's queries, keys and values, in one matmul.

    They are stored as `q_proj`, `k_proj` and `v_proj`; or, if `fused`, as one matrix under this
    module's own name. The other options are those of `Linear`.
    """

    def __init__(
        self, width: int, heads: Heads, spec: Spec, *, fused: bool = False, **options: Any
    ) -> None:
        self.dim = heads.shard(spec).dim
        query, kv = heads.query * heads.dim, heads.kv * heads.dim
        if not fused:
            options.setdefault("stored", {"q_proj": query, "k_proj": kv, "v_proj": kv})
        sections = [(query, None), (kv, heads.kv), (kv, heads.kv)]
        super().__init__(width, query + 2 * kv, spec, sections=sections, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return super().forward(x, residual).view(len(x), -1, self.dim)


class QKRope(InlineModule):
    """`QKVLinear`'s result -> queries [tokens, query, dim] and keys [tokens, kv, dim].

    With `norm_eps`, each head goes through an RMSNorm first, whose weights are `q_norm` and
    `k_norm` in the parent module, stored less `norm_offset`. With no `rope`, nothing is rotated.
    """

    def __init__(
        self,
        heads: Heads,
        spec: Spec,
        rope: Rope | None,
        *,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
    ) -> None:
        own, self.rope = heads.shard(spec), rope

        def for_each_head(q: Tensor, k: Tensor) -> Tensor:
            return norm_offset + torch.cat([q.expand(own.query, -1), k.expand(own.kv, -1)])[None]

        norms = {f"{side}_norm.weight": offset_scale(own.dim, norm_offset) for side in "qk"}
        self.head_norms = None if norm_eps is None else weight(norms, prepare=for_each_head)
        rope_dim = rope.dim if rope else 0
        self.qk_rope = qk_rope(own.query, own.kv, own.dim, rope_dim, norm_eps, spec.dtype)

    def forward(self, qkv: Tensor) -> tuple[Tensor, Tensor]:
        angles = rope_angles(self.rope, self.step) if self.rope else None
        queries, keys = self.qk_rope(qkv, self.head_norms, angles)
        return queries, keys


class PagedAttention(InlineModule):
    """Caches the step's keys and values, and attends to each sequence's.

    `forward` takes the queries and keys, and `QKVLinear`'s result for its values. It returns
    [tokens, query * dim] in the spec's dtype.

    | Option | Means |
    |---|---|
    | `scale` | What the scores are multiplied by. It is 1 / sqrt(dim) by default. |
    | `window` | A token sees this many keys at most, and a sequence reuses a fixed ring of pages. |
    | `softcap` | A score s becomes softcap * tanh(s / softcap). |
    | `sinks` | The parent module stores `sinks`: a score for each head, which has no value. |
    """

    def __init__(
        self,
        heads: Heads,
        spec: Spec,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: bool = False,
    ) -> None:
        own, dtype = heads.shard(spec), spec.dtype
        self.sinks, self.longest_decode = None, 1 + spec.drafting
        if sinks:
            stored = Stored(shape=(heads.query,))
            self.sinks = weight(stored, prepare=lambda whole: spec.ranks.shard(whole)[:, None])
        # Older checkpoints store RoPE's frequencies. As in transformers, the config decides them.
        self.rotary_emb = _StoredFrequencies(heads.dim)
        self.ring_pages = pages_for(window + _WAVE) if window else 0
        width, ring_rows = own.kv * own.dim, self.ring_pages * PAGE_SIZE or None
        self.keys = self.values = cache(width, dtype, rows_per_sequence=ring_rows)
        how = Softmax(own.dim**-0.5 if scale is None else scale, window, softcap, sinks)
        sizes = own.query, own.kv, own.dim, how, dtype
        self.write_cache = write_cache((own.query + 2 * own.kv) * own.dim, width, dtype)
        self.prefill_attention = prefill_attention(*sizes)
        self.decode_attention = decode_attention(*sizes)

    def forward(self, queries: Tensor, keys: Tensor, qkv: Tensor) -> Tensor:
        out = self.launch.blank(queries.shape, queries.dtype)
        if not self.ring_pages:
            self._attend(self.step, queries, keys, qkv, out)
            return out.flatten(1)
        for rows, wave in self.step.in_rings(self.ring_pages, _WAVE):
            self._attend(wave, queries[rows], keys[rows], qkv[rows], out[rows])
        return out.flatten(1)

    def _attend(self, step: Step, queries: Tensor, keys: Tensor, qkv: Tensor, out: Tensor) -> None:
        caches = self.keys, self.values
        self.write_cache(keys.flatten(1), qkv.flatten(1), step.slot_mapping, *caches)
        paged, mask = (*caches, step.block_table), causal_mask(step.device)
        decodes, prefills = step.query_tiles(PREFILL_TOKENS, self.longest_decode)
        if prefills.numel():
            inputs = queries.flatten(1), *paged, prefills, mask
            self.prefill_attention(*inputs, self.sinks, out.flatten(1))
        if decodes.numel():
            rest = decodes, mask if self.ring_pages else None, self.sinks
            self.decode_attention(queries.flatten(0, 1), *paged, *rest, out.flatten(0, 1))


class _StoredFrequencies(Module):
    def __init__(self, dim: int) -> None:
        self.inv_freq = Stored(shape=(dim // 2,), optional=True)


class Attention(Module):
    """residual + grouped-query attention, under transformers' usual names.

    `bias` and `output_bias` say which projections have biases. `rope`, `norm_eps` and
    `norm_offset` are as for `QKRope`, and the other options as for `PagedAttention`.
    """

    def __init__(
        self,
        width: int,
        heads: Heads,
        spec: Spec,
        rope: Rope | None,
        *,
        bias: bool = False,
        output_bias: bool = False,
        residual: bool = True,
        norm_eps: float | None = None,
        norm_offset: float = 0.0,
        **options: Any,
    ) -> None:
        self.qkv_proj = QKVLinear(width, heads, spec, bias=bias)
        self.o_proj = RowParallelLinear(
            heads.query * heads.dim, width, spec, bias=output_bias, residual=residual
        )
        self.rope = QKRope(heads, spec, rope, norm_eps=norm_eps, norm_offset=norm_offset)
        self.attention = PagedAttention(heads, spec, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        qkv = self.qkv_proj(x)
        return self.o_proj(self.attention(*self.rope(qkv), qkv), residual)
