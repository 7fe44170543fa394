"""W8A8: INT8 weights with a scale for each output, times INT8 rows with a scale for each token.

Both are symmetric: a row's largest magnitude, its peak, becomes 127.
"""

import pypto
import torch
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC
from torch import Tensor

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.linear import Columns, gated, project
from zoo_core.ops.tiles import (
    Index,
    Tile,
    pypto_dtype,
    row_tile_height,
    rows_of,
    set_vector_tile,
    to_fp32,
    tuned,
)

_LARGEST_CODE = 127.0
_SMALLEST_SCALE = 1e-30  # a row of zeros then gets codes of zero
_BAND_ROWS = 256


def quantized_weights(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """[out, in] in FP32 -> (codes, scales [1, out])."""
    codes, scales = torch.empty_like(matrix, dtype=torch.int8), matrix.new_empty(len(matrix), 1)
    if not matrix.is_meta:
        bands = (torch.split(tensor, _BAND_ROWS) for tensor in (matrix, codes, scales))
        for rows, own_codes, own_scales in zip(*bands, strict=True):
            own_scales[:] = (rows.abs().amax(1, True) / _LARGEST_CODE).clamp(min=_SMALLEST_SCALE)
            own_codes[:] = (rows / own_scales).round_()
    return codes, scales.view(1, -1)


def row_scales(width: int, dtype: torch.dtype) -> Kernel:
    """x -> each row's scale. A kernel of its own, so that ranks that split a row can agree."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    @pypto.frontend.jit(**tuned())
    def row_scales(
        x: pypto.Tensor([DYNAMIC, width], element), out: pypto.Tensor([DYNAMIC, 1], DT_FP32)
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width])
            peak = pypto.amax(pypto.abs(to_fp32(rows_of(x, row, rows))), -1, keepdim=True)
            out[row:, 0:] = pypto.maximum(peak / _LARGEST_CODE, _SMALLEST_SCALE)

    return row_scales


def _to_int8(x: Tile) -> Tile:
    """The 910B casts to INT8 only from FP16, which holds every code exactly."""
    whole = pypto.cast(x, DT_INT32, pypto.CastMode.CAST_RINT)
    half = pypto.cast(whole, DT_FP16, pypto.CastMode.CAST_RINT)
    return pypto.cast(half, DT_INT8, pypto.CastMode.CAST_RINT)


def row_codes(width: int, dtype: torch.dtype) -> Kernel:
    """(x, its scales) -> its codes."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    @pypto.frontend.jit(**tuned())
    def row_codes(
        x: pypto.Tensor([DYNAMIC, width], element),
        scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_INT8),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width], multiple=32)
            out[row:, 0:] = _to_int8(to_fp32(rows_of(x, row, rows)) / rows_of(scales, row, rows))

    return row_codes


def rescaled(product: Tile, token_scales: Tile, weight_scales: Tile, first: Index) -> Tile:
    """A block of a product of codes, whose weights' scales start at `first`."""
    shape, valid = [1, product.shape[1]], [1, product.valid_shape[1]]
    return product * token_scales * pypto.view(weight_scales, shape, [0, first], valid_shape=valid)


def _project(
    x: tuple[Tile, Tile],
    weight: tuple[Tile, Tile],
    row: Index,
    rows: int,
    first: Index,
    by: Columns,
) -> Tile:
    product = project(rows_of(x[0], row, rows), weight[0], first, by)
    return rescaled(product, rows_of(x[1], row, rows), weight[1], first)


def int8_linear(inputs: int, outputs: int) -> Kernel:
    """`linear`, with codes and scales in place of x and of the weight."""
    columns = Columns.of(inputs, outputs)

    @pypto.frontend.jit(**tuned())
    def int8_linear(
        x: pypto.Tensor([DYNAMIC, inputs], DT_INT8),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        weight: pypto.Tensor([outputs, inputs], DT_INT8),
        scales: pypto.Tensor([1, outputs], DT_FP32),
        out: pypto.Tensor([DYNAMIC, outputs], DT_FP32),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                block = (row, tile_rows, column, columns)
                out[row:, column:] = _project((x, x_scales), (weight, scales), *block)

    return int8_linear


def int8_linear_residual(inputs: int, outputs: int) -> Kernel:
    """`linear_residual`, with codes and scales in place of x and of the weight."""
    columns = Columns.of(inputs, outputs)

    @pypto.frontend.jit(**tuned())
    def int8_linear_residual(
        x: pypto.Tensor([DYNAMIC, inputs], DT_INT8),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        weight: pypto.Tensor([outputs, inputs], DT_INT8),
        scales: pypto.Tensor([1, outputs], DT_FP32),
        residual: pypto.Tensor([DYNAMIC, outputs], DT_FP32),
        out: pypto.Tensor([DYNAMIC, outputs], DT_FP32),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                product = _project((x, x_scales), (weight, scales), row, tile_rows, column, columns)
                stream = pypto.view(residual, [tile_rows, columns.block], [row, column])
                out[row:, column:] = product + stream

    return int8_linear_residual


def int8_swiglu(inputs: int, outputs: int, dtype: torch.dtype, limit: float | None) -> Kernel:
    """`swiglu`, with codes and scales in place of x and of each weight."""
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs)

    @pypto.frontend.jit(**tuned())
    def int8_swiglu(
        x: pypto.Tensor([DYNAMIC, inputs], DT_INT8),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        gate: pypto.Tensor([outputs, inputs], DT_INT8),
        gate_scales: pypto.Tensor([1, outputs], DT_FP32),
        up: pypto.Tensor([outputs, inputs], DT_INT8),
        up_scales: pypto.Tensor([1, outputs], DT_FP32),
        out: pypto.Tensor([DYNAMIC, outputs], element),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                block = (row, tile_rows, column, columns)
                gates = _project((x, x_scales), (gate, gate_scales), *block)
                ups = _project((x, x_scales), (up, up_scales), *block)
                out[row:, column:] = pypto.cast(gated(gates, ups, limit), element)

    return int8_swiglu
