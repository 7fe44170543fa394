"""The gates: on attention's output, on the delta rule's state, and after its norm."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC

from zoo_core.ops.activations import sigmoid, silu, softplus
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.tiles import (
    columns_of,
    pypto_dtype,
    row_tile_height,
    rows_of,
    set_vector_tile,
    to_fp32,
    tuned,
)
from zoo_core.plugin import Kernel

_TILE_ELEMENTS = 4096  # two inputs and a gate's temporaries are alive at once
_ROWS = 64  # of a head's width, or of a number a head


def output_gate(width: int, dtype: torch.dtype) -> Kernel:
    """(attention's heads, gates) -> heads * sigmoid(gates)."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    @pypto.frontend.jit(**tuned())
    def output_gate(
        heads: pypto.Tensor([DYNAMIC, width], element),
        gates: pypto.Tensor([DYNAMIC, width], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for row in pypto.loop(0, heads.shape[0], rows):
            set_vector_tile([rows, width], _TILE_ELEMENTS)
            gated = to_fp32(rows_of(heads, row, rows)) * sigmoid(rows_of(gates, row, rows))
            out[row:, 0:] = pypto.cast(gated, element)

    return output_gate


def delta_gates(heads: int) -> Kernel:
    """(a and b side by side, -exp(A_log), dt_bias) -> (the log of each decay, each beta)."""

    @pypto.frontend.jit(**tuned())
    def delta_gates(
        rates: pypto.Tensor([DYNAMIC, 2 * heads], DT_FP32),
        scale: pypto.Tensor([1, heads], DT_FP32),
        bias: pypto.Tensor([1, heads], DT_FP32),
        decays: pypto.Tensor([DYNAMIC, heads], DT_FP32),
        betas: pypto.Tensor([DYNAMIC, heads], DT_FP32),
    ):
        for row in pypto.loop(0, rates.shape[0], _ROWS):
            set_vector_tile([_ROWS, heads], _TILE_ELEMENTS)
            decays[row:, 0:] = softplus(columns_of(rates, row, _ROWS, 0, heads) + bias) * scale
            betas[row:, 0:] = sigmoid(columns_of(rates, row, _ROWS, heads, heads))

    return delta_gates


def gated_norm(dim: int, eps: float, dtype: torch.dtype) -> Kernel:
    """(x and gates with a row a head, weight) -> RMSNorm(x) * silu(gates), in `dtype`."""
    element, rows = pypto_dtype(dtype), 2 * _ROWS

    @pypto.frontend.jit(**tuned())
    def gated_norm(
        x: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        gates: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, dim])
            normed = rms_normalize(rows_of(x, row, rows), eps) * weight
            out[row:, 0:] = pypto.cast(normed * silu(rows_of(gates, row, rows)), element)

    return gated_norm
