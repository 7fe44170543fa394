"""A lightning indexer's kernels: score every cached key for each token, and keep the best."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.attention import (
    KEYS_PER_TILE,
    MASKED,
    is_first,
    is_last,
)
from zoo_core.ops.chip import TOP_K_TILE_BYTES
from zoo_core.ops.compat import forwarding
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.kv_cache import naive_gather, read_pages
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Index,
    Tile,
    jit_options,
    join,
    one_task,
    pypto_dtype,
    round_up,
    rows_of,
    set_cube_tile,
    whole_rows,
    with_rows,
)
from zoo_core.plugin.step import PAGE_SIZE

__all__ = [
    "attention_tile",
    "gather_tile",
    "index_scores",
    "keys_per_round",
    "padded_count",
    "top_keys",
]

_TOP_K_TILE = 1 << (TOP_K_TILE_BYTES // 4).bit_length() - 1  # the power of two that fits, in FP32
_WIDEST_GATHER = 2048
_SCORED_PAGES = 16  # by one task


@op
def index_scores(heads: int, dim: int, dtype: torch.dtype, tokens_per_key: int) -> Op:
    """Score each token's visible keys: a sum over heads of weight * relu(query . key / sqrt(dim)).

    Queries [tokens * heads, dim], head weights [tokens * heads, 1], key cache, block table,
    `Step.visible_keys`, out [tokens, keys]. The scores of hidden keys are left unwritten.
    """
    element, page_rows = pypto_dtype(dtype), PAGE_SIZE // tokens_per_key
    size = max(KEYS_PER_TILE, _SCORED_PAGES * page_rows)

    def emit(
        queries: pypto.Tensor([DYNAMIC, dim], element),
        head_weights: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        key_cache: pypto.Tensor([DYNAMIC, dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        visible: pypto.Tensor([DYNAMIC, 2], DT_INT32),
        out: pypto.Tensor([DYNAMIC, DYNAMIC], DT_FP32),
    ):
        for token in pypto.loop(visible.shape[0]):
            sequence, count = visible[token, 0], visible[token, 1]
            for start in pypto.loop(0, count, size):
                length = (count - start).min(size)
                pages = block_table, sequence, start, length, [size, dim]
                keys = read_pages(key_cache, *pages, 0, page_rows)
                set_cube_tile(heads, dim, PAGE_SIZE, element)
                own = whole_rows(queries, token * heads, heads)
                scores = pypto.matmul(own, keys, DT_FP32, b_trans=True)
                pypto.set_vec_tile_shapes(heads, 128)  # the sum wants every head in one tile
                with one_task():
                    scores = pypto.view(scores, scores.shape, [0, 0], valid_shape=[heads, length])
                    weights = whole_rows(head_weights, token * heads, heads)
                    total = pypto.sum(pypto.maximum(scores, 0.0) * weights, 0, keepdim=True)
                    out[token:, start:] = total * dim**-0.5

    def naive(a: Arguments) -> None:
        queries, weights = a.queries.view(-1, heads, dim).float(), a.head_weights.view(-1, heads)
        for token, (sequence, count) in enumerate(a.visible.tolist()):
            pages = a.block_table[sequence]
            keys = naive_gather(a.key_cache, pages, torch.arange(count), page_rows)
            a.out[token, :count] = weights[token] @ (queries[token] @ keys.T * dim**-0.5).relu()

    return Op(emit, naive, jit_options(cube_merge=min(size // page_rows, 8), vector_batch=8))


def keys_per_round(count: int) -> int:
    """How many keys each round of `top_keys` takes in."""
    return round_up(count, KEYS_PER_TILE)


def gather_tile(count: int) -> int:
    """How many selected keys to gather at once. A selection is padded to whole tiles."""
    return min(round_up(count, 16), KEYS_PER_TILE)


def padded_count(count: int) -> int:
    """How many keys `top_keys` returns when it selects `count`."""
    return round_up(count, gather_tile(count))


def attention_tile(count: int, visible: int) -> int:
    """How many selected keys attention should take at once, if at most `visible` can be seen.

    Carrying a softmax from tile to tile takes several times the dependency edges of one large
    tile, but a ragged tile costs as much as a full one.
    """
    small, padded = gather_tile(count), padded_count(count)
    sizes = range(small, _WIDEST_GATHER + 1, small)
    return small if visible <= small else max(size for size in sizes if padded % size == 0)


def _round_of_candidates(
    scores: Tile,
    key_ids: Tile,
    lengths: Tile,
    row: Index,
    start: Index,
    width: int,
    may_see_none: bool,
) -> tuple[Tile, Tile]:
    rows = (scores.shape[0] - row).min(VECTOR_ROWS)
    pypto.set_vec_tile_shapes(1, min(width, _TOP_K_TILE))
    shape, valid = [VECTOR_ROWS, width], [rows, width]
    ids = pypto.view(key_ids, [1, width], [0, start], valid_shape=[1, width])
    ids = pypto.expand_clone(ids, shape, valid_shape=valid)
    last = rows_of(lengths, row, VECTOR_ROWS) - 1.0
    hidden = pypto.gt(ids - last, 0.0)
    ids = pypto.minimum(ids, last)  # so that the padding is safe to gather
    if may_see_none:
        ids = pypto.maximum(ids, 0.0)
    return pypto.where(
        hidden, MASKED, pypto.view(scores, shape, [row, start], valid_shape=valid)
    ), ids


def _best(values: Tile, ids: Tile, count: int) -> tuple[Tile, Tile]:
    width = values.shape[1]
    pypto.set_vec_tile_shapes(1, min(width, _TOP_K_TILE))
    best, places = pypto.topk(values, count, -1, True)
    pypto.set_vec_tile_shapes(1, width)  # a gather cannot split its source
    return best, pypto.gather(ids, -1, places)


def _joined(kept: Tile, new: Tile) -> Tile:
    return join(with_rows(kept, new.valid_shape[0]), new)


@op
def top_keys(count: int, *, may_see_none: bool = True) -> Op:
    """Scores [tokens, keys], key ids [1, keys], visible counts [tokens, 1] -> the best keys.

    The inputs are FP32, and the ids count from 0. The result is [tokens, padded_count(count)],
    best first, and padded with the last visible key. PyPTO's topk has a fixed width, so each round
    merges one more stretch of keys with the best so far. Unless a token `may_see_none`, every count
    must be at least 1.
    """
    width, kept = keys_per_round(count), padded_count(count)

    def emit(
        scores: pypto.Tensor([DYNAMIC, DYNAMIC], DT_FP32),
        key_ids: pypto.Tensor([1, DYNAMIC], DT_FP32),
        lengths: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        out: pypto.Tensor([DYNAMIC, kept], DT_INT32),
    ):
        for row in pypto.loop(0, scores.shape[0], VECTOR_ROWS):
            kept_values = pypto.tensor([VECTOR_ROWS, kept], DT_FP32, "kept_values")
            kept_ids = pypto.tensor([VECTOR_ROWS, kept], DT_FP32, "kept_ids")
            for stretch in pypto.loop(scores.shape[1] // width):
                values, ids = _round_of_candidates(
                    scores, key_ids, lengths, row, stretch * width, width, may_see_none
                )
                if is_first(stretch):
                    kept_values[:], kept_ids[:] = _best(values, ids, kept)
                else:
                    kept_values[:], kept_ids[:] = _best(
                        _joined(kept_values, values), _joined(kept_ids, ids), kept
                    )
                if is_last(stretch):
                    chosen = with_rows(kept_ids, (scores.shape[0] - row).min(VECTOR_ROWS))
                    out[row:, 0:] = pypto.cast(chosen, DT_INT32, pypto.CastMode.CAST_RINT)

    def naive(a: Arguments) -> None:
        for row, length in enumerate(a.lengths[:, 0].int().tolist()):
            a.out[row] = max(length - 1, 0)
            a.out[row, : min(length, kept)] = a.scores[row, :length].topk(min(length, kept)).indices

    return Op(emit, naive)


__getattr__ = forwarding(__name__, "select_keys", "selection_kernels")
