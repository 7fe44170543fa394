"""A lightning indexer's kernels: score every cached key for each token, and keep the best."""

from functools import lru_cache

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch import Tensor

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.attention import KEYS_PER_TILE, MASKED, PAGES_PER_TASK, scores_of
from zoo_core.ops.kv_cache import read_pages
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Index,
    Tile,
    join,
    pypto_dtype,
    round_up,
    rows_of,
    tuned,
    whole_rows,
    with_rows,
)
from zoo_core.plugin.step import PAGE_SIZE, Launcher, Step

_TOP_K_TILE = 4096  # a topk tile must stay under 22 KB
_WIDEST_GATHER = 2048


def index_scores(heads: int, dim: int, dtype: torch.dtype, tokens_per_key: int) -> Kernel:
    """(queries, head weights, key cache, block table, `Step.visible_keys`, out).

    out[token, key] = sum over heads of weight * relu(query . key), up to a constant factor that
    changes no ranking. Queries and weights have a row a head. Hidden keys are left unwritten.
    """
    element = pypto_dtype(dtype)

    @pypto.frontend.jit(**tuned(cube_merge=PAGES_PER_TASK))
    def index_scores(
        queries: pypto.Tensor([DYNAMIC, dim], element),
        head_weights: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        key_cache: pypto.Tensor([DYNAMIC, dim], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        visible: pypto.Tensor([DYNAMIC, 2], DT_INT32),
        out: pypto.Tensor([DYNAMIC, DYNAMIC], DT_FP32),
    ):
        for token in pypto.loop(visible.shape[0]):
            for start in pypto.loop(0, visible[token, 1], KEYS_PER_TILE):
                length = (visible[token, 1] - start).min(KEYS_PER_TILE)
                keys = read_pages(
                    key_cache,
                    block_table,
                    visible[token, 0],
                    start,
                    length,
                    [KEYS_PER_TILE, dim],
                    0,
                    PAGE_SIZE // tokens_per_key,
                )
                scores = scores_of(whole_rows(queries, token * heads, heads), keys, dim**-0.5)
                scores = pypto.view(scores, scores.shape, [0, 0], valid_shape=[heads, length])
                pypto.set_vec_tile_shapes(heads, 128)  # the sum wants every head in one tile
                weighted = pypto.maximum(scores, 0.0) * whole_rows(
                    head_weights, token * heads, heads
                )
                out[token:, start:] = pypto.sum(weighted, 0, keepdim=True)

    return index_scores


def keys_per_round(count: int) -> int:
    return round_up(count, KEYS_PER_TILE)


def gather_tile(count: int) -> int:
    """How many selected keys to gather at once. A selection is padded to whole tiles."""
    return min(round_up(count, 16), KEYS_PER_TILE)


def padded_count(count: int) -> int:
    return round_up(count, gather_tile(count))


def attention_tile(count: int, visible: int) -> int:
    """For attention over a selection. Carrying a softmax from tile to tile takes several times the
    dependency edges of one large tile, but a ragged tile costs as much as a full one.
    """
    small, padded = gather_tile(count), padded_count(count)
    sizes = range(small, _WIDEST_GATHER + 1, small)
    return small if visible <= small else max(size for size in sizes if padded % size == 0)


def _round_of_candidates(
    scores: Tile, key_ids: Tile, lengths: Tile, row: Index, start: Index, width: int
) -> tuple[Tile, Tile]:
    rows = (scores.shape[0] - row).min(VECTOR_ROWS)
    pypto.set_vec_tile_shapes(1, min(width, _TOP_K_TILE))
    shape, valid = [VECTOR_ROWS, width], [rows, width]
    ids = pypto.view(key_ids, [1, width], [0, start], valid_shape=[1, width])
    ids = pypto.expand_clone(ids, shape, valid_shape=valid)
    last = rows_of(lengths, row, VECTOR_ROWS) - 1.0
    hidden = pypto.gt(ids - last, 0.0)
    ids = pypto.maximum(pypto.minimum(ids, last), 0.0)  # so that the padding is safe to gather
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


def top_keys(count: int) -> Kernel:
    """(scores, key ids FP32 [1, keys] holding 0.., lengths FP32) -> each row's best keys.

    Best first: only the first `count` matter, or as many as are visible. PyPTO's topk has a fixed
    width, so each round merges one more stretch of keys with the best so far.
    """
    width, kept = keys_per_round(count), padded_count(count)

    @pypto.frontend.jit(**tuned())
    def top_keys(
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
                    scores, key_ids, lengths, row, stretch * width, width
                )
                if pypto.is_loop_begin(stretch):
                    kept_values[:], kept_ids[:] = _best(values, ids, kept)
                else:
                    kept_values[:], kept_ids[:] = _best(
                        _joined(kept_values, values), _joined(kept_ids, ids), kept
                    )
                if pypto.is_loop_end(stretch):
                    chosen = with_rows(kept_ids, (scores.shape[0] - row).min(VECTOR_ROWS))
                    out[row:, 0:] = pypto.cast(chosen, DT_INT32, pypto.CastMode.CAST_RINT)

    return top_keys


def selection_kernels(
    heads: int, dim: int, count: int, dtype: torch.dtype, tokens_per_key: int = 1
) -> dict[str, Kernel]:
    return {
        "index_scores": index_scores(heads, dim, dtype, tokens_per_key),
        "top_keys": top_keys(count),
    }


@lru_cache(maxsize=8)
def _key_ids(width: int, device: torch.device) -> Tensor:
    return torch.arange(width, dtype=torch.float32)[None].to(device)


def select_keys(
    launch: Launcher,
    queries: Tensor,
    head_weights: Tensor,
    key_cache: Tensor,
    step: Step,
    count: int,
    tokens_per_key: int = 1,
) -> Tensor:
    """Launch `selection_kernels` on queries [tokens, heads, dim]. Returns the keys, padded."""
    visible = step.visible_keys(tokens_per_key)
    width = round_up(max(step.context // tokens_per_key, 1), keys_per_round(count))
    scores = launch.blank([len(queries), width], torch.float32)
    by_head = (queries.flatten(0, 1), head_weights.view(-1, 1))
    launch("index_scores", *by_head, key_cache, step.block_table, visible, scores)
    lengths = step.derived(("key counts", tokens_per_key), lambda: visible[:, 1:].float())
    chosen: Tensor = launch("top_keys", scores, _key_ids(width, step.device), lengths.contiguous())
    launch.selected("keys", chosen)
    return chosen
