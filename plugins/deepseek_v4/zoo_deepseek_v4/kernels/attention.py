"""Attention over a token's window and its compressed entries, with a sink for each head.

Every head shares one row a token as both key and value, so the output is rotated back by the
query's angle. Queries and output have a row a head. A token is described by its row in the step,
its window's first row in the ring, the window's length, its chunk, and its number of entries.
"""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.attention import OnlineSoftmax, is_first, is_last, naive_attention, scores_of
from zoo_core.ops.kv_cache import gather_rows, naive_gather
from zoo_core.ops.rope import ROPE_TILE_ELEMENTS
from zoo_core.ops.tiles import (
    Index,
    Tile,
    jit_options,
    pypto_dtype,
    set_vector_tile,
    whole_rows,
    with_rows,
)
from zoo_core.plugin import PAGE_SIZE
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels.rope import naive_rotate_last, rotate_last


def _window(ring: Tile, tokens: Tile, token: Index, size: int) -> Tile:
    dim = ring.shape[1]
    return pypto.view(ring, [size, dim], [tokens[token, 1], 0], valid_shape=[tokens[token, 2], dim])


def _attend(
    softmax: OnlineSoftmax, queries: Tile, row: Index, heads: int, keys: Tile, first: bool
) -> tuple[Tile, Tile]:
    scores = scores_of(whole_rows(queries, row * heads, heads), keys, keys.shape[1] ** -0.5)
    return softmax.add(scores, keys, first)


def _finished(softmax: OnlineSoftmax, mix: Tile, total: Tile, sinks: Tile, angles: Tile) -> Tile:
    """A sink takes its share of the softmax, and has no value."""
    set_vector_tile(mix.shape, ROPE_TILE_ELEMENTS)
    return rotate_last(mix / (total + softmax.weight_of(sinks)), angles)


def _naive(a: Arguments, heads: int, page_rows: int = 0) -> None:
    for row, first, length, sequence, entries in a.tokens.tolist():
        own, keys = slice(row * heads, (row + 1) * heads), a.ring[first : first + length].float()
        if entries:
            selected = a.block_table[sequence], a.selected[row, :entries], page_rows
            keys = torch.cat([keys, naive_gather(a.cache, *selected)])
        scores = a.queries[own].float() @ keys.T * keys.shape[1] ** -0.5
        a.out[own] = naive_rotate_last(naive_attention(scores, keys, a.sinks), a.angles[row])


@op
def window_attention(config: DeepseekV4Config, heads: int, dtype: torch.dtype) -> Op:
    """Queries [tokens * heads, dim], ring, tokens [n, 5], sinks [heads, 1], inverse angles, out."""
    element, dim = pypto_dtype(dtype), config.head_dim
    window, rope_dim = config.sliding_window, config.qk_rope_head_dim

    def emit(
        queries: pypto.Tensor([DYNAMIC, dim], element),
        ring: pypto.Tensor([DYNAMIC, dim], element),
        tokens: pypto.Tensor([DYNAMIC, 5], DT_INT32),
        sinks: pypto.Tensor([heads, 1], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for token in pypto.loop(tokens.shape[0]):
            row, softmax = [tokens[token, 0], OnlineSoftmax(heads, dim, heads)]
            keys = _window(ring, tokens, token, window)
            mix, total = _attend(softmax, queries, row, heads, keys, True)
            result = _finished(softmax, mix, total, sinks, whole_rows(angles, row, 1))
            out[row * heads :, 0:] = pypto.cast(result, element)

    def naive(a: Arguments) -> None:
        _naive(a, heads)

    return Op(emit, naive, jit_options(vector_batch=4))


@op
def compressed_attention(
    config: DeepseekV4Config, heads: int, ratio: int, tile: int, dtype: torch.dtype
) -> Op:
    """As `window_attention`, with the cache, block table and selected entries before out.

    The first tile of keys is the window. The others gather `tile` selected entries each.
    """
    element, dim = pypto_dtype(dtype), config.head_dim
    window, rope_dim, context = config.sliding_window, config.qk_rope_head_dim, config.context_limit

    def emit(
        queries: pypto.Tensor([DYNAMIC, dim], element),
        ring: pypto.Tensor([DYNAMIC, dim], element),
        tokens: pypto.Tensor([DYNAMIC, 5], DT_INT32),
        sinks: pypto.Tensor([heads, 1], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        cache: pypto.Tensor([STATIC, dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        selected: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for token in pypto.loop(tokens.shape[0]):
            row, softmax = [tokens[token, 0], OnlineSoftmax(heads, dim, heads)]
            for block in pypto.loop(pypto.ceildiv(tokens[token, 4], tile) + 1):
                first = is_first(block)
                if first:
                    keys = _window(ring, tokens, token, window)
                else:
                    start = (block - 1) * tile
                    entries = pypto.view(selected, [1, tile], [row, start], valid_shape=[1, tile])
                    keys = gather_rows(
                        cache, block_table, tokens[token, 3], entries, context, PAGE_SIZE // ratio
                    )
                    keys = with_rows(keys, (tokens[token, 4] - start).min(tile))
                mix, total = _attend(softmax, queries, row, heads, keys, first)
                if is_last(block):
                    result = _finished(softmax, mix, total, sinks, whole_rows(angles, row, 1))
                    out[row * heads :, 0:] = pypto.cast(result, element)

    def naive(a: Arguments) -> None:
        _naive(a, heads, PAGE_SIZE // ratio)

    return Op(emit, naive, jit_options(cube_merge=4, vector_batch=4))
