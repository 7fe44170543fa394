"""W8A8: INT8 weights with a scale for each output, times INT8 rows with a scale for each token.

Both are symmetric: a row's largest magnitude, its peak, becomes 127.
"""

import pypto
import torch
from pypto import DT_FP16, DT_FP32, DT_INT8, DT_INT32, DYNAMIC
from torch import Tensor

from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import (
    Tile,
    pypto_dtype,
    row_tile_height,
    rows_of,
    set_vector_tile,
    to_fp32,
)

__all__ = ["per_token_quant", "quantize_rows", "quantized_weights", "row_codes", "row_scales"]

_LARGEST_CODE = 127.0
_SMALLEST_SCALE = 1e-30  # a row of zeros then gets codes of zero
_BAND_ROWS = 256


def quantized_weights(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix [out, in] in FP32 -> its codes, and its scales [1, out]."""
    codes, scales = torch.empty_like(matrix, dtype=torch.int8), matrix.new_empty(len(matrix), 1)
    if not matrix.is_meta:
        bands = (torch.split(tensor, _BAND_ROWS) for tensor in (matrix, codes, scales))
        for rows, own_codes, own_scales in zip(*bands, strict=True):
            own_scales[:] = _naive_scales(rows)
            own_codes[:] = (rows / own_scales).round_()
    return codes, scales.view(1, -1)


def _scales(x: Tile) -> Tile:
    peak = pypto.amax(pypto.abs(x), -1, keepdim=True)
    return pypto.maximum(peak / _LARGEST_CODE, _SMALLEST_SCALE)


def _naive_scales(x: Tensor) -> Tensor:
    return (x.float().abs().amax(1, True) / _LARGEST_CODE).clamp(min=_SMALLEST_SCALE)


@op
def quantize_rows(width: int, dtype: torch.dtype) -> Op:
    """x [tokens, width] -> its INT8 codes [tokens, width], and its scales [tokens, 1]."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    def emit(
        x: pypto.Tensor([DYNAMIC, width], element),
        codes: pypto.Tensor([DYNAMIC, width], DT_INT8),
        scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width], multiple=32)
            values = to_fp32(rows_of(x, row, rows))
            scales[row:, 0:] = own = _scales(values)
            codes[row:, 0:] = _to_int8(values / own)

    def naive(a: Arguments) -> None:
        a.scales[:] = _naive_scales(a.x)
        a.codes[:] = (a.x.float() / a.scales).round()

    return Op(emit, naive)


@op
def row_scales(width: int, dtype: torch.dtype) -> Op:
    """x [tokens, width] -> each row's scale [tokens, 1], for `per_token_quant`."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    def emit(x: pypto.Tensor([DYNAMIC, width], element), out: pypto.Tensor([DYNAMIC, 1], DT_FP32)):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width])
            out[row:, 0:] = _scales(to_fp32(rows_of(x, row, rows)))

    def naive(a: Arguments) -> None:
        a.out[:] = _naive_scales(a.x)

    return Op(emit, naive)


def _to_int8(x: Tile) -> Tile:
    """The 910B casts to INT8 only from FP16, which holds every code exactly."""
    whole = pypto.cast(x, DT_INT32, pypto.CastMode.CAST_RINT)
    half = pypto.cast(whole, DT_FP16, pypto.CastMode.CAST_RINT)
    return pypto.cast(half, DT_INT8, pypto.CastMode.CAST_RINT)


@op
def per_token_quant(width: int, dtype: torch.dtype) -> Op:
    """x [tokens, width], its scales [tokens, 1] -> its INT8 codes [tokens, width]."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    def emit(
        x: pypto.Tensor([DYNAMIC, width], element),
        scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_INT8),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width], multiple=32)
            out[row:, 0:] = _to_int8(to_fp32(rows_of(x, row, rows)) / rows_of(scales, row, rows))

    def naive(a: Arguments) -> None:
        a.out[:] = (a.x.float() / a.scales).round()

    return Op(emit, naive)


row_codes = per_token_quant  # its released name
