"""What an INT8 checkpoint can need beyond W8A8's usual ops.

Static projections round their inputs by a stored scale. And projections that are usually one
matmul have to run apart when their types differ, so their results have to be joined.
"""

from collections.abc import Iterator

import pypto
import torch
from pypto import DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC
from torch import Tensor

from zoo_core.ops.activations import Activation, GatedActivation, gated, naive_gated
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.int8 import _to_int8
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Index,
    Tile,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    to_fp32,
    whole_rows,
)

_LOWEST_CODE, _HIGHEST_CODE = -128.0, 127.0
_TILE_ELEMENTS = 4096  # several inputs and their temporaries are alive at once


def _static_quant(x: Tile, scale: Tile, offset: Tile) -> Tile:
    set_vector_tile(x.shape, _TILE_ELEMENTS, multiple=32)
    shifted = to_fp32(x) / scale + offset
    return _to_int8(pypto.minimum(pypto.maximum(shifted, _LOWEST_CODE), _HIGHEST_CODE))


def _naive_codes(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return (x.float() / scale + offset).round().clamp(_LOWEST_CODE, _HIGHEST_CODE)


def _ones_for(x: Tile) -> Tile:
    return pypto.full([x.shape[0], 1], 1.0, DT_FP32, valid_shape=[x.valid_shape[0], 1])


@op
def static_quant(width: int, dtype: torch.dtype) -> Op:
    """x [tokens, width], scale and offset [1, width] -> INT8 codes, and ones [tokens, 1].

    A code is round(x / scale + offset). The ones are the rows' scales for `linear`, whose weights'
    scales and bias undo the scale and the offset.
    """

    def emit(
        x: pypto.Tensor([DYNAMIC, width], pypto_dtype(dtype)),
        scale: pypto.Tensor([1, width], DT_FP32),
        offset: pypto.Tensor([1, width], DT_FP32),
        codes: pypto.Tensor([DYNAMIC, width], DT_INT8),
        ones: pypto.Tensor([DYNAMIC, 1], DT_FP32),
    ):
        for row in pypto.loop(0, x.shape[0], VECTOR_ROWS):
            rows = rows_of(x, row, VECTOR_ROWS)
            codes[row:, 0:] = _static_quant(rows, scale, offset)
            ones[row:, 0:] = _ones_for(rows)

    def naive(a: Arguments) -> None:
        a.codes[:], a.ones[:] = _naive_codes(a.x, a.scale, a.offset), 1.0

    return Op(emit, naive)


def _expert_tiles(x: Tile, starts: Tile, counts: Tile) -> Iterator[tuple[Index, Index, Tile]]:
    """The loops over rows that are sorted by expert: an expert, a first row, and the tile there."""
    for expert in pypto.loop(starts.shape[1]):
        for done in pypto.loop(0, counts[0, expert], VECTOR_ROWS):
            row, width = starts[0, expert] + done, x.shape[1]
            valid = [(counts[0, expert] - done).min(VECTOR_ROWS), width]
            yield expert, row, pypto.view(x, [VECTOR_ROWS, width], [row, 0], valid_shape=valid)


def _naive_runs(a: Arguments) -> Iterator[tuple[int, slice]]:
    for expert, (first, count) in enumerate(torch.cat([a.starts, a.counts]).T.tolist()):
        yield expert, slice(first, first + count)


@op
def expert_static_quant(width: int, dtype: torch.dtype) -> Op:
    """`static_quant` for rows sorted by expert, each with its expert's scale and offset."""

    def emit(
        x: pypto.Tensor([DYNAMIC, width], pypto_dtype(dtype)),
        scales: pypto.Tensor([STATIC, width], DT_FP32),
        offsets: pypto.Tensor([STATIC, width], DT_FP32),
        starts: pypto.Tensor([1, STATIC], DT_INT32),
        counts: pypto.Tensor([1, STATIC], DT_INT32),
        codes: pypto.Tensor([DYNAMIC, width], DT_INT8),
        ones: pypto.Tensor([DYNAMIC, 1], DT_FP32),
    ):
        for expert, row, rows in _expert_tiles(x, starts, counts):
            own = [whole_rows(table, expert, 1) for table in (scales, offsets)]
            codes[row:, 0:] = _static_quant(rows, *own)
            ones[row:, 0:] = _ones_for(rows)

    def naive(a: Arguments) -> None:
        for expert, rows in _naive_runs(a):
            a.codes[rows] = _naive_codes(a.x[rows], a.scales[expert], a.offsets[expert])
            a.ones[rows] = 1.0

    return Op(emit, naive)


@op
def expert_bias(width: int) -> Op:
    """x [rows, width], biases [experts, width], starts, counts -> each row plus its expert's."""

    def emit(
        x: pypto.Tensor([DYNAMIC, width], DT_FP32),
        biases: pypto.Tensor([STATIC, width], DT_FP32),
        starts: pypto.Tensor([1, STATIC], DT_INT32),
        counts: pypto.Tensor([1, STATIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
    ):
        for expert, row, rows in _expert_tiles(x, starts, counts):
            set_vector_tile(rows.shape, _TILE_ELEMENTS)
            out[row:, 0:] = rows + whole_rows(biases, expert, 1)

    def naive(a: Arguments) -> None:
        for expert, rows in _naive_runs(a):
            a.out[rows] = a.x[rows] + a.biases[expert]

    return Op(emit, naive)


@op
def silu_and_mul(
    width: int,
    dtype: torch.dtype,
    limit: float | None,
    activation: Activation | GatedActivation = "silu",
) -> Op:
    """gate and up [tokens, width] -> activation(gate) * up in `dtype`, as `swiglu` ends."""
    element = pypto_dtype(dtype)

    def emit(
        gate: pypto.Tensor([DYNAMIC, width], DT_FP32),
        up: pypto.Tensor([DYNAMIC, width], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for row in pypto.loop(0, gate.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, width], _TILE_ELEMENTS)
            gates, ups = (rows_of(side, row, VECTOR_ROWS) for side in (gate, up))
            out[row:, 0:] = pypto.cast(gated(gates, ups, limit, activation), element)

    def naive(a: Arguments) -> None:
        a.out[:] = naive_gated(a.gate, a.up, limit, activation)

    return Op(emit, naive)


@op
def concat(left_width: int, right_width: int, dtype: torch.dtype) -> Op:
    """left [tokens, left_width] and right [tokens, right_width] -> their columns, joined."""
    element = pypto_dtype(dtype)

    def emit(
        left: pypto.Tensor([DYNAMIC, left_width], element),
        right: pypto.Tensor([DYNAMIC, right_width], element),
        out: pypto.Tensor([DYNAMIC, left_width + right_width], element),
    ):
        for row in pypto.loop(0, left.shape[0], VECTOR_ROWS):
            for first, side in ((0, left), (left_width, right)):
                set_vector_tile([VECTOR_ROWS, side.shape[1]])
                out[row:, first:] = rows_of(side, row, VECTOR_ROWS)

    def naive(a: Arguments) -> None:
        a.out[:] = torch.cat([a.left, a.right], 1)

    return Op(emit, naive)
