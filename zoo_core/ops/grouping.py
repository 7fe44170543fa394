"""Sort (token, expert) pairs by expert, on the device, and move their rows."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import (
    Index,
    Tile,
    jit_options,
    pypto_dtype,
    round_up,
    rows_of,
    set_cube_tile,
    set_vector_tile,
    to_fp32,
    unrolled,
    whole_rows,
    with_rows,
)

__all__ = ["combine", "dispatch", "sort_by_expert", "sorting_tables"]

_PAIRS = 128  # in a tile: each tile waits for the one before


def _one_hot(pairs: Tile, first: Index, expert_ids: Tile) -> Tile:
    """[pairs, experts], by arithmetic: the vector unit cannot compare integers."""
    experts = expert_ids.shape[1]
    pypto.set_vec_tile_shapes(_PAIRS, min(round_up(experts, 16), 64))
    picks = to_fp32(rows_of(pairs, first, _PAIRS))
    valid = [picks.valid_shape[0], experts]
    ids = pypto.expand_clone(expert_ids, [_PAIRS, experts], valid_shape=valid)
    return pypto.maximum(pypto.abs(ids - picks) * -1.0 + 1.0, 0.0)


def sorting_tables(experts: int) -> dict[str, torch.Tensor]:
    """The constant inputs of `sort_by_expert`."""
    return {
        "expert_ids": torch.arange(experts, dtype=torch.float32)[None],
        "earlier_pairs": torch.ones(_PAIRS, _PAIRS).tril(-1),
    }


def _earlier_hits(earlier: Tile, hits: Tile) -> Tile:
    """A running count down the rows, as a product: cumsum cannot lower a ragged tile."""
    pairs, experts = hits.valid_shape[0], hits.shape[1]
    set_cube_tile(_PAIRS, _PAIRS, min(experts, 64), DT_FP32)
    triangle = pypto.view(earlier, earlier.shape, [0, 0], valid_shape=[pairs, pairs])
    return with_rows(pypto.matmul(triangle, hits, DT_FP32), pairs)


def _to_int32(x: Tile) -> Tile:
    return pypto.cast(x, DT_INT32, pypto.CastMode.CAST_RINT)


@op
def sort_by_expert(experts: int) -> Op:
    """Each pair's expert [pairs, 1], `sorting_tables` -> rows [pairs, 1], extents [2, experts].

    A pair's row is its place in a stable sort by expert. The extents are each expert's first row
    and its number of rows.
    """

    def emit(
        pairs: pypto.Tensor([DYNAMIC, 1], DT_INT32),
        expert_ids: pypto.Tensor([1, experts], DT_FP32),
        earlier: pypto.Tensor([_PAIRS, _PAIRS], DT_FP32),
        rows: pypto.Tensor([DYNAMIC, 1], DT_INT32),
        extents: pypto.Tensor([2, experts], DT_INT32),
    ):
        counts = pypto.tensor([1, experts], DT_FP32, "counts")
        next_row = pypto.tensor([1, experts], DT_FP32, "next_row")
        for first in pypto.loop(0, pairs.shape[0], _PAIRS):
            if pypto.cond(pypto.is_loop_begin(first)):
                counts[:] = pypto.sum(_one_hot(pairs, first, expert_ids), 0, keepdim=True)
            else:
                counts[:] = counts + pypto.sum(_one_hot(pairs, first, expert_ids), 0, keepdim=True)
        for _ in pypto.loop(1):
            set_vector_tile([1, experts])
            next_row[:] = pypto.cumsum(counts, 1) - counts
            extents[0:, 0:] = _to_int32(next_row)
            extents[1:, 0:] = _to_int32(counts)
        for first in pypto.loop(0, pairs.shape[0], _PAIRS):
            hits = _one_hot(pairs, first, expert_ids)
            places = (_earlier_hits(earlier, hits) + next_row) * hits
            rows[first:, 0:] = _to_int32(pypto.sum(places, -1, keepdim=True))
            next_row[:] = next_row + pypto.sum(hits, 0, keepdim=True)

    def naive(a: Arguments) -> None:
        counts = a.pairs[:, 0].bincount(minlength=experts)
        a.rows[:, 0] = a.pairs[:, 0].argsort(stable=True).argsort()
        a.extents[:] = torch.stack([counts.cumsum(0) - counts, counts])

    return Op(emit, naive, jit_options(vector_batch=1))  # a chain, with cores to spare


@op
def dispatch(width: int, chosen: int, dtype: torch.dtype) -> Op:
    """x [tokens, width], rows [tokens, chosen], out [tokens * chosen, width].

    It copies each token to the sorted rows of its experts.
    """
    element = pypto_dtype(dtype)

    def emit(
        x: pypto.Tensor([DYNAMIC, width], element),
        rows: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for token in unrolled(x.shape[0]):
            set_vector_tile([1, width])
            row = whole_rows(x, token, 1)
            for pick in range(chosen):
                out[rows[token, pick] :, 0:] = row

    def naive(a: Arguments) -> None:
        a.out[a.rows] = a.x[:, None]

    return Op(emit, naive, jit_options(vector_batch=chosen))


@op
def combine(width: int, chosen: int) -> Op:
    """Add each token's weighted sum of its experts' outputs to a base, in FP32.

    base [tokens, width], outputs [tokens * chosen, width], rows and weights [tokens, chosen] ->
    out [tokens, width].
    """

    def mixed(total: Tile, outputs: Tile, rows: Tile, weights: Tile, token: Index) -> Tile:
        for pick in range(chosen):
            weight = pypto.view(weights, [1, 1], [token, pick], valid_shape=[1, 1])
            total = total + whole_rows(outputs, rows[token, pick], 1) * weight
        return total

    def emit(
        base: pypto.Tensor([DYNAMIC, width], DT_FP32),
        outputs: pypto.Tensor([DYNAMIC, width], DT_FP32),
        rows: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
        weights: pypto.Tensor([DYNAMIC, chosen], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
    ):
        for token in unrolled(base.shape[0]):
            set_vector_tile([1, width], 4096)
            out[token:, 0:] = mixed(whole_rows(base, token, 1), outputs, rows, weights, token)

    def naive(a: Arguments) -> None:
        a.out[:] = a.base + (a.outputs[a.rows] * a.weights[..., None]).sum(1)

    return Op(emit, naive)
