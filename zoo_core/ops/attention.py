"""Causal grouped-query attention over the paged cache, with an online softmax."""

from functools import lru_cache

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.kv_cache import read_pages
from zoo_core.ops.tiles import (
    Index,
    Tile,
    pypto_dtype,
    set_cube_tile,
    set_vector_tile,
    tuned,
    whole_rows,
    with_rows,
)
from zoo_core.plugin.step import PAGE_SIZE, Launcher, Step

KEYS_PER_TILE = 512
PREFILL_TOKENS = 128  # the cube's tallest tile
PAGES_PER_TASK = 13  # as many as keep the scores of five heads within one vector tile
_SCORE_TILE = 9216
MASKED = -1e30  # finite, so that no infinities are subtracted


def decode_tile_keys(context: int) -> int:
    """Each tile adds dependency edges, but a ragged one costs as much as a full one."""
    return KEYS_PER_TILE if context <= KEYS_PER_TILE else PAGES_PER_TASK * PAGE_SIZE


@lru_cache(maxsize=4)
def causal_mask(device: torch.device) -> torch.Tensor:
    """Every mask that a prefill tile can need, as a window of one table: see `_mask_window`."""
    keys = torch.arange(2 * KEYS_PER_TILE + PREFILL_TOKENS) - KEYS_PER_TILE
    return torch.where(keys <= torch.arange(PREFILL_TOKENS)[:, None], 0.0, MASKED).to(device)


def _mask_window(mask: Tile, lead: Index, valid: list[Index]) -> Tile:
    """The mask of a tile whose first query is `lead` positions after its first key."""
    column = (KEYS_PER_TILE - lead).max(0)
    return pypto.view(mask, [PREFILL_TOKENS, KEYS_PER_TILE], [0, column], valid_shape=valid)


def query_tile(tiles: Tile, index: Index) -> list[Index]:
    """A row of `Step.decode_tiles` or `Step.prefill_tiles`, as scalars."""
    return [tiles[index, field] for field in range(4)]


def scores_of(queries: Tile, keys: Tile, scale: float) -> Tile:
    # A page at a time, so that the cube loads pages straight from the cache, with no copy first.
    set_cube_tile(queries.shape[0], queries.shape[1], min(keys.shape[0], PAGE_SIZE), keys.dtype)
    product = pypto.matmul(queries, keys, DT_FP32, b_trans=True)
    set_vector_tile(product.shape, _SCORE_TILE)
    # Lowering loses a product's valid shape unless a view states it.
    valid = [queries.valid_shape[0], keys.valid_shape[0]]
    return pypto.view(product, product.shape, [0, 0], valid_shape=valid) * scale


def is_first(iteration: Index) -> bool:
    """PyPTO records the loop's body once for each answer."""
    return bool(pypto.cond(pypto.is_loop_begin(iteration)))


class OnlineSoftmax:
    """softmax(scores) @ values, summed over the iterations of a loop on tiles of keys."""

    def __init__(self, rows: int, width: int, valid_rows: Index) -> None:
        self._valid_rows = valid_rows
        self._peak = pypto.tensor([rows, 1], DT_FP32, "peak")
        self._total = pypto.tensor([rows, 1], DT_FP32, "total")
        self._mix = pypto.tensor([rows, width], DT_FP32, "mix")

    def add(self, scores: Tile, values: Tile, first: bool) -> tuple[Tile, Tile]:
        """Returns the weighted values and the sum of the weights so far: divide at the end."""
        set_vector_tile(scores.shape, _SCORE_TILE)
        peak = pypto.amax(scores, -1, keepdim=True)
        if not first:
            peak = pypto.maximum(peak, self._carried(self._peak))
        weights = pypto.exp(scores - peak)
        total = pypto.sum(weights, -1, keepdim=True)
        rounded = pypto.cast(weights, values.dtype)
        set_cube_tile(
            scores.shape[0], values.shape[0], values.shape[1], values.dtype, deepest=PAGE_SIZE
        )
        mix = pypto.matmul(rounded, values, DT_FP32)
        set_vector_tile(mix.shape)
        if not first:
            decay = pypto.exp(self._carried(self._peak) - peak)
            total = total + self._carried(self._total) * decay
            mix = mix + self._carried(self._mix) * decay
        self._peak[:], self._total[:], self._mix[:] = peak, total, mix
        return self._carried(self._mix), self._carried(self._total)

    def weight_of(self, score: Tile) -> Tile:
        """Of one more score a row, on the scale of the sum that `add` returned."""
        return pypto.exp(score - self._carried(self._peak))

    def _carried(self, state: Tile) -> Tile:
        return with_rows(state, self._valid_rows)


def decode_attention(
    heads: int, kv_heads: int, head_dim: int, scale: float, dtype: torch.dtype
) -> Kernel:
    """(queries, key cache, value cache, block table, `Step.decode_tiles`, out).

    Queries and output have a row a head. The heads of a group share one load of their keys.
    """
    element, group = pypto_dtype(dtype), heads // kv_heads

    @pypto.frontend.jit(**tuned(cube_merge=PAGES_PER_TASK))
    def decode_attention(
        queries: pypto.Tensor([DYNAMIC, head_dim], element),
        key_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        value_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        out: pypto.Tensor([DYNAMIC, head_dim], element),
        tile_keys: int,
    ):
        for tile in pypto.loop(tiles.shape[0]):
            token, _, sequence, position = query_tile(tiles, tile)
            for kv_head in pypto.loop(kv_heads):
                row = token * heads + kv_head * group
                softmax = OnlineSoftmax(group, head_dim, group)
                for block in pypto.loop(position // tile_keys + 1):
                    start = block * tile_keys
                    length = (position + 1 - start).min(tile_keys)
                    pages = (
                        block_table,
                        sequence,
                        start,
                        length,
                        [tile_keys, head_dim],
                        kv_head * head_dim,
                    )
                    q = whole_rows(queries, row, group)
                    scores = scores_of(q, read_pages(key_cache, *pages), scale)
                    mix, total = softmax.add(
                        scores, read_pages(value_cache, *pages), is_first(block)
                    )
                    if pypto.is_loop_end(block):
                        out[row:, 0:] = pypto.cast(mix / total, element)

    return decode_attention


def prefill_attention(
    heads: int, kv_heads: int, head_dim: int, scale: float, dtype: torch.dtype
) -> Kernel:
    """(queries, key cache, value cache, block table, `Step.prefill_tiles`, causal mask, out)."""
    element, group = pypto_dtype(dtype), heads // kv_heads
    q_tile, kv_tile = [PREFILL_TOKENS, head_dim], [KEYS_PER_TILE, head_dim]

    @pypto.frontend.jit(**tuned(cube_merge=PAGES_PER_TASK))
    def prefill_attention(
        queries: pypto.Tensor([DYNAMIC, heads * head_dim], element),
        key_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        value_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        mask: pypto.Tensor([STATIC, STATIC], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads * head_dim], element),
    ):
        for tile in pypto.loop(tiles.shape[0]):
            row, tokens, sequence, position = query_tile(tiles, tile)
            for head in pypto.loop(heads):
                column, kv_column = head * head_dim, head // group * head_dim
                softmax = OnlineSoftmax(PREFILL_TOKENS, head_dim, tokens)
                for block in pypto.loop(pypto.ceildiv(position + tokens, KEYS_PER_TILE)):
                    start = block * KEYS_PER_TILE
                    length = (position + tokens - start).min(KEYS_PER_TILE)
                    pages = (block_table, sequence, start, length, kv_tile, kv_column)
                    q = pypto.view(queries, q_tile, [row, column], valid_shape=[tokens, head_dim])
                    scores = scores_of(q, read_pages(key_cache, *pages), scale)
                    scores = scores + _mask_window(mask, position - start, [tokens, length])
                    mix, total = softmax.add(
                        scores, read_pages(value_cache, *pages), is_first(block)
                    )
                    if pypto.is_loop_end(block):
                        out[row:, column:] = pypto.cast(mix / total, element)

    return prefill_attention


def attention_kernels(
    heads: int, kv_heads: int, head_dim: int, scale: float, dtype: torch.dtype
) -> dict[str, Kernel]:
    return {
        "prefill_attention": prefill_attention(heads, kv_heads, head_dim, scale, dtype),
        "decode_attention": decode_attention(heads, kv_heads, head_dim, scale, dtype),
    }


def attend(
    launch: Launcher, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, step: Step
) -> torch.Tensor:
    """Launch `attention_kernels` on queries [tokens, heads, dim] and the two caches."""
    heads, paged = launch.blank(queries.shape, queries.dtype), (keys, values, step.block_table)
    if (tiles := step.prefill_tiles(PREFILL_TOKENS)).numel():
        mask = causal_mask(step.device)
        launch("prefill_attention", queries.flatten(1), *paged, tiles, mask, heads.flatten(1))
    if (tiles := step.decode_tiles).numel():
        by_head, tile_keys = (queries.flatten(0, 1), *paged), decode_tile_keys(step.context)
        launch("decode_attention", *by_head, tiles, heads.flatten(0, 1), tile_keys=tile_keys)
    return heads
