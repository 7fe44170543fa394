"""Causal grouped-query attention over the paged cache, with an online softmax."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC
from torch import Tensor

from zoo_core.ops.activations import soft_cap
from zoo_core.ops.chip import L2_LINE_BYTES, REDUCTION_TILE_BYTES
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.kv_cache import naive_gather, read_pages
from zoo_core.ops.tiles import (
    VECTOR_TILE_ELEMENTS,
    Index,
    Tile,
    ceil_div,
    jit_options,
    one_task,
    pypto_dtype,
    set_cube_tile,
    set_vector_tile,
    whole_rows,
    with_rows,
)
from zoo_core.plugin.step import PAGE_SIZE

__all__ = [
    "KEYS_PER_TILE",
    "MASKED",
    "PREFILL_TOKENS",
    "OnlineSoftmax",
    "Softmax",
    "causal_mask",
    "decode_attention",
    "is_first",
    "is_last",
    "mask_window",
    "naive_attention",
    "prefill_attention",
    "scores_of",
]

KEYS_PER_TILE = 512
"""The keys in a tile of prefill attention."""
PREFILL_TOKENS = 128
"""The queries in a tile of prefill attention: the cube's tallest."""
_TASK_COLUMNS = 1024  # of the cache
_LONG_TILE_ELEMENTS = 2**20
_SCORE_TILE = REDUCTION_TILE_BYTES // 4
MASKED = -1e30
"""The score of a hidden key. It is finite, so that no infinities are subtracted."""


@dataclass(frozen=True)
class Softmax:
    """How attention weighs its keys."""

    scale: float
    """What the scores are multiplied by."""
    window: int | None = None
    """How many of the latest keys a token sees, its own included."""
    softcap: float | None = None
    """With this, a score s becomes softcap * tanh(s / softcap)."""
    sinks: bool = False
    """Whether each head has a learned score that takes a share of the softmax, with no value."""


@lru_cache(maxsize=4)
def causal_mask(device: torch.device) -> torch.Tensor:
    """Every mask that a prefill tile can need, as a window of one table: see `mask_window`."""
    keys = torch.arange(2 * KEYS_PER_TILE + PREFILL_TOKENS) - KEYS_PER_TILE
    return torch.where(keys <= torch.arange(PREFILL_TOKENS)[:, None], 0.0, MASKED).to(device)


def mask_window(mask: Tile, lead: Index, valid: list[Index]) -> Tile:
    """The mask of a tile whose first query is `lead` positions after its first key."""
    return _mask_from(mask, KEYS_PER_TILE - lead, [PREFILL_TOKENS, KEYS_PER_TILE], valid)


def _mask_from(mask: Tile, column: Index, shape: list[int], valid: list[Index]) -> Tile:
    return pypto.view(mask, shape, [0, column.max(0)], valid_shape=valid)


def _too_old(mask: Tile, lead: Index, window: int, shape: list[int], valid: list[Index]) -> Tile:
    """Hides the keys that a query `window` positions earlier would have seen."""
    column = (KEYS_PER_TILE + window - lead).min(KEYS_PER_TILE + PREFILL_TOKENS)
    return _mask_from(mask, column, shape, valid) * -1.0 + MASKED


def _first_key(position: Index, window: int | None) -> Index:
    """The start of the page that holds the earliest key that a query sees."""
    return (position + 1 - window).max(0) // PAGE_SIZE * PAGE_SIZE if window else 0


def query_tile(tiles: Tile, index: Index) -> list[Index]:
    """A row of `Step.decode_tiles` or `Step.prefill_tiles`, as scalars."""
    return [tiles[index, field] for field in range(4)]


def scores_of(queries: Tile, keys: Tile, scale: float) -> Tile:
    """queries @ keys.T * scale, in FP32."""
    return _scores([queries], [keys], scale)


def _scores(queries: list[Tile], keys: list[Tile], scale: float) -> Tile:
    """Each run of queries has its own keys."""
    (rows, dim), (count, _) = queries[0].shape, keys[0].shape
    # A page at a time, so that the cube loads pages straight from the cache, with no copy first.
    set_cube_tile(rows, dim, min(count, PAGE_SIZE), keys[0].dtype)
    pairs = zip(queries, keys, strict=True)
    product = _stacked([pypto.matmul(q, k, DT_FP32, b_trans=True) for q, k in pairs])
    _set_score_tile(product.shape)
    # Lowering loses a product's valid shape unless a view states it.
    valid = [product.shape[0] - rows + queries[0].valid_shape[0], keys[0].valid_shape[0]]
    return pypto.view(product, product.shape, [0, 0], valid_shape=valid) * scale


def _set_score_tile(shape: list[int]) -> int:
    """Tiles of equal height, which it returns."""
    rows, keys = shape
    height = ceil_div(rows, ceil_div(rows, max(1, _SCORE_TILE // keys)))
    set_vector_tile([height, keys], _SCORE_TILE)
    return height


def _mixed(weights: Tile, values: list[Tile]) -> Tile:
    rows, (count, width) = weights.shape[0] // len(values), values[0].shape
    set_cube_tile(rows, count, width, weights.dtype, deepest=PAGE_SIZE)
    if len(values) == 1:
        return pypto.matmul(weights, values[0], DT_FP32)
    valid = [rows, values[0].valid_shape[0]]
    runs = (
        pypto.view(weights, [rows, count], [first, 0], valid_shape=valid)
        for first in range(0, weights.shape[0], rows)
    )
    mixes = [pypto.matmul(run, own, DT_FP32) for run, own in zip(runs, values, strict=True)]
    return with_rows(_stacked(mixes), weights.shape[0])


def _stacked(tiles: list[Tile]) -> Tile:
    """One below another. Unlike a concat, this has the cube store them there, with no copy."""
    if len(tiles) == 1:
        return tiles[0]
    rows, width = tiles[0].shape
    stack = pypto.tensor([len(tiles) * rows, width], tiles[0].dtype, "stack")
    for number, tile in enumerate(tiles):
        stack[number * rows : (number + 1) * rows, 0:] = tile
    return stack


def _by_head(tile: Tile, dim: int) -> list[Tile]:
    shape, valid = [tile.shape[0], dim], [tile.valid_shape[0], dim]
    columns = range(0, tile.shape[1], dim)
    return [pypto.view(tile, shape, [0, column], valid_shape=valid) for column in columns]


def _block_diagonals(runs: list[Tile], blocks: int) -> list[Tile]:
    """For each `blocks` runs of queries, a matrix of zeros with those on its diagonal."""
    if blocks == 1:
        return runs
    height, dim = runs[0].shape
    set_vector_tile([len(runs) * height, blocks * dim], 2 * VECTOR_TILE_ELEMENTS)
    with one_task():
        zeros = pypto.full([height, dim], 0.0, runs[0].dtype)
        bands = [
            pypto.concat([run if n == number % blocks else zeros for n in range(blocks)], -1)
            for number, run in enumerate(runs)
        ]
        stack = pypto.concat(bands, 0)
    shape = [blocks * height, blocks * dim]
    return [pypto.view(stack, shape, [row, 0]) for row in range(0, stack.shape[0], shape[0])]


def is_first(iteration: Index) -> bool:
    """Whether this is a loop's first iteration. PyPTO records the body once for each answer."""
    return bool(pypto.cond(pypto.is_loop_begin(iteration)))


def is_last(iteration: Index) -> bool:
    """Whether this is a loop's last iteration."""
    return bool(pypto.cond(pypto.is_loop_end(iteration)))


class OnlineSoftmax:
    """softmax(scores) @ values, summed over the iterations of a loop on tiles of keys.

    Each tile is weighed by its own peak, so only the last, small step waits for the tile before.
    """

    def __init__(self, rows: int, width: int, valid_rows: Index) -> None:
        self._valid_rows = valid_rows
        self._peak = pypto.tensor([rows, 1], DT_FP32, "peak")
        self._total = pypto.tensor([rows, 1], DT_FP32, "total")
        self._mix = pypto.tensor([rows, width], DT_FP32, "mix")

    def add(self, scores: Tile, values: Tile | list[Tile], first: bool) -> tuple[Tile, Tile]:
        """Take in a tile. Returns the weighted values and the sum of weights so far.

        With a list of values, each is for an equal run of the rows.
        """
        values = values if isinstance(values, list) else [values]
        rows = _set_score_tile(scores.shape)
        peak = pypto.amax(scores, -1, keepdim=True)
        weights = pypto.exp(scores - peak)
        total = pypto.sum(weights, -1, keepdim=True)
        mix = _mixed(pypto.cast(weights, values[0].dtype), values)
        # PyPTO cannot compile the scope below if one of its tiles spans two of the scores'.
        room = max(1, VECTOR_TILE_ELEMENTS // mix.shape[1])
        set_vector_tile([max(n for n in range(1, room + 1) if rows % n == 0), mix.shape[1]])
        # Left to itself, PyPTO joins this with the softmax, which then has to wait too.
        with one_task():
            if not first:
                before = self._carried(self._peak)
                highest = pypto.maximum(peak, before)
                new, old = pypto.exp(peak - highest), pypto.exp(before - highest)
                total = total * new + self._carried(self._total) * old
                mix, peak = mix * new + self._carried(self._mix) * old, highest
            self._peak[:], self._total[:], self._mix[:] = peak, total, mix
        return self._carried(self._mix), self._carried(self._total)

    def weight_of(self, score: Tile) -> Tile:
        """The weight of one more score a row, on the scale of the sum that `add` returned."""
        return pypto.exp(score - self._carried(self._peak))

    def _carried(self, state: Tile) -> Tile:
        return with_rows(state, self._valid_rows)


def naive_attention(
    scores: Tensor, values: Tensor, sinks: Tensor | None = None, softcap: float | None = None
) -> Tensor:
    """For naive versions: softmax(scores [heads, keys]) @ values, with any sinks [heads, 1]."""
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    if sinks is None:
        return scores.softmax(-1) @ values
    return torch.cat([scores, sinks], -1).softmax(-1)[:, :-1] @ values


def _naive(a: Arguments, heads: int, kv_heads: int, dim: int, how: Softmax) -> None:
    queries, out = (t.view(-1, kv_heads, heads // kv_heads, dim) for t in (a.queries, a.out))
    for row, tokens, sequence, start in a.tiles.tolist():
        for token, end in enumerate(range(start + 1, start + tokens + 1), row):
            seen = a.block_table[sequence], torch.arange(max(0, end - (how.window or end)), end)
            keys, values = (
                naive_gather(cache, *seen).view(-1, kv_heads, dim)
                for cache in (a.key_cache, a.value_cache)
            )
            for head in range(kv_heads):
                scores = queries[token, head].float() @ keys[:, head].T * how.scale
                sinks = a.sinks.view(kv_heads, -1, 1)[head] if how.sinks else None
                out[token, head] = naive_attention(scores, values[:, head], sinks, how.softcap)


@op
def decode_attention(
    heads: int,
    kv_heads: int,
    head_dim: int,
    how: Softmax,
    dtype: torch.dtype,
    *,
    heads_per_task: int | None = None,
    keys_per_task: int | None = None,
) -> Op:
    """Attention for the chunks of one token. The heads of a group share one load of their keys.

    Queries [tokens * heads, head_dim], key and value caches [rows, kv_heads * head_dim], block
    table, `Step.decode_tiles`, `causal_mask` if there is a window, any sinks [heads, 1], and out,
    which is shaped as the queries.

    A task takes `keys_per_task` keys of `heads_per_task` key-value heads, or up to four times as
    many keys while a sequence has that many left: stitching a small task takes longer than loading
    its keys. Narrow heads share a matmul, so that their keys load in whole cache lines.
    """
    element, group = pypto_dtype(dtype), heads // kv_heads
    divisors = [n for n in range(1, min(kv_heads, 8) + 1) if kv_heads % n == 0]
    together = heads_per_task or max(n for n in divisors if n == 1 or n * head_dim <= _TASK_COLUMNS)
    filling = ceil_div(L2_LINE_BYTES, head_dim * dtype.itemsize)
    joined = max(n for n in range(1, filling + 1) if together % n == 0)
    # A lone head takes more keys instead, but a window's mask is only one tile wide.
    most_keys = KEYS_PER_TILE * (1 if how.window else 2)
    short = keys_per_task or (most_keys if kv_heads == 1 else KEYS_PER_TILE)
    rows, width = together * group, together * head_dim
    long = min(4 * short, _LONG_TILE_ELEMENTS // width // short * short)
    has_long_tiles = long > short and not how.window

    def emit(
        queries: pypto.Tensor([DYNAMIC, head_dim], element),
        key_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        value_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        mask: pypto.Tensor([STATIC, STATIC], DT_FP32) if how.window else None,
        sinks: pypto.Tensor([heads, 1], DT_FP32) if how.sinks else None,
        out: pypto.Tensor([DYNAMIC, head_dim], element),
    ):
        def add_keys(softmax: OnlineSoftmax, start: Index, count: int, is_start: bool) -> Any:
            length = (position + 1 - start).min(count)
            pages = block_table, sequence, start, length, [count, width], kv_head * head_dim
            runs = [whole_rows(queries, row + n * group, group) for n in range(together)]
            q = _block_diagonals(runs, joined)
            scores = _scores(
                q, _by_head(read_pages(key_cache, *pages), joined * head_dim), how.scale
            )
            if how.softcap:
                scores = soft_cap(scores, how.softcap)
            if how.window:
                lead = position - start
                scores = scores + _too_old(mask, lead, how.window, [1, count], [1, length])
            values = _by_head(read_pages(value_cache, *pages), joined * head_dim)
            return softmax.add(scores, values, is_start)

        for tile in pypto.loop(tiles.shape[0]):
            token, _, sequence, position = query_tile(tiles, tile)
            first = _first_key(position, how.window)
            rest = position // long * long if has_long_tiles else first
            for kv_head in pypto.loop(0, kv_heads, together):
                row = token * heads + kv_head * group
                softmax = OnlineSoftmax(rows, joined * head_dim, rows)
                for block in pypto.loop(position // long) if has_long_tiles else ():
                    add_keys(softmax, block * long, long, is_first(block))
                for block in pypto.loop((position - rest) // short + 1):
                    start = rest + block * short
                    mix, total = add_keys(softmax, start, short, bool(pypto.cond(start == first)))
                    if is_last(block):
                        with one_task():
                            if how.sinks:
                                own = whole_rows(sinks, kv_head * group, rows)
                                total = total + softmax.weight_of(own)
                            mixed = pypto.cast(mix / total, element)
                            for n in range(together):
                                corner = [n * group, n % joined * head_dim]
                                own = pypto.view(mixed, [group, head_dim], corner)
                                out[row + n * group :, 0:] = own

    def naive(a: Arguments) -> None:
        _naive(a, heads, kv_heads, head_dim, how)

    options = jit_options(cube_merge=short // PAGE_SIZE, cube_batch=min(together // joined, 2))
    tilings = {"heads_per_task": divisors[-3:], "keys_per_task": (most_keys // 2, most_keys)}
    return Op(emit, naive, options, tilings=tilings)


@op
def prefill_attention(
    heads: int,
    kv_heads: int,
    head_dim: int,
    how: Softmax,
    dtype: torch.dtype,
    *,
    heads_per_body: int = 1,
) -> Op:
    """Attention for the longer chunks, a tile of one head's queries at a time.

    Queries [tokens, heads * head_dim], key and value caches [rows, kv_heads * head_dim], block
    table, `Step.prefill_tiles`, `causal_mask`, any sinks [heads, 1], and out, which is shaped as
    the queries. A stitch holds 128 loop bodies, so more `heads_per_body` make fewer stitches.
    """
    element, group = pypto_dtype(dtype), heads // kv_heads
    q_tile, kv_tile = [PREFILL_TOKENS, head_dim], [KEYS_PER_TILE, head_dim]

    def emit(
        queries: pypto.Tensor([DYNAMIC, heads * head_dim], element),
        key_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        value_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        mask: pypto.Tensor([STATIC, STATIC], DT_FP32),
        sinks: pypto.Tensor([heads, 1], DT_FP32) if how.sinks else None,
        out: pypto.Tensor([DYNAMIC, heads * head_dim], element),
    ):
        for tile in pypto.loop(tiles.shape[0]):
            row, tokens, sequence, position = query_tile(tiles, tile)
            first = _first_key(position, how.window)
            for first_head in pypto.loop(0, heads, heads_per_body):
                own = [first_head + n for n in range(heads_per_body)]
                softmaxes = [OnlineSoftmax(PREFILL_TOKENS, head_dim, tokens) for _ in own]
                for block in pypto.loop(pypto.ceildiv(position + tokens - first, KEYS_PER_TILE)):
                    start = first + block * KEYS_PER_TILE
                    length = (position + tokens - start).min(KEYS_PER_TILE)
                    lead, valid = position - start, [tokens, length]
                    begins, ends = is_first(block), is_last(block)
                    for head, softmax in zip(own, softmaxes, strict=True):
                        column, kv_column = head * head_dim, head // group * head_dim
                        pages = (block_table, sequence, start, length, kv_tile, kv_column)
                        q = pypto.view(
                            queries, q_tile, [row, column], valid_shape=[tokens, head_dim]
                        )
                        scores = scores_of(q, read_pages(key_cache, *pages), how.scale)
                        if how.softcap:
                            scores = soft_cap(scores, how.softcap)
                        scores = scores + mask_window(mask, lead, valid)
                        if how.window:
                            scores = scores + _too_old(mask, lead, how.window, scores.shape, valid)
                        mix, total = softmax.add(scores, read_pages(value_cache, *pages), begins)
                        if ends:
                            if how.sinks:
                                total = total + softmax.weight_of(whole_rows(sinks, head, 1))
                            out[row:, column:] = pypto.cast(mix / total, element)

    def naive(a: Arguments) -> None:
        _naive(a, heads, kv_heads, head_dim, how)

    tilings = {"heads_per_body": [n for n in (1, 2, 4, 8) if heads % n == 0]}
    pairs = min(heads_per_body, 2)
    options = jit_options(cube_merge=KEYS_PER_TILE // PAGE_SIZE, cube_batch=pairs, vector_batch=4)
    return Op(emit, naive, options, tilings=tilings)
