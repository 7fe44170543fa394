"""The gates: on attention's output, on the delta rule's state, and after its norm."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.activations import sigmoid, silu, softplus
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.tiles import (
    columns_of,
    pypto_dtype,
    row_tile_height,
    rows_of,
    set_vector_tile,
    to_fp32,
)

_TILE_ELEMENTS = 4096  # two inputs and a gate's temporaries are alive at once
_ROWS = 64  # of a head's width, or of a number a head


@op
def output_gate(width: int, dtype: torch.dtype) -> Op:
    """Attention's heads and their gates [tokens, width] -> heads * sigmoid(gates)."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    def emit(
        heads: pypto.Tensor([DYNAMIC, width], element),
        gates: pypto.Tensor([DYNAMIC, width], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for row in pypto.loop(0, heads.shape[0], rows):
            set_vector_tile([rows, width], _TILE_ELEMENTS)
            gated = to_fp32(rows_of(heads, row, rows)) * sigmoid(rows_of(gates, row, rows))
            out[row:, 0:] = pypto.cast(gated, element)

    def naive(a: Arguments) -> None:
        a.out[:] = a.heads * a.gates.sigmoid()

    return Op(emit, naive)


@op
def delta_gates(heads: int) -> Op:
    """a and b [tokens, 2 * heads], -exp(A_log), dt_bias -> log decays, betas [tokens, heads]."""

    def emit(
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

    def naive(a: Arguments) -> None:
        a.decays[:] = functional.softplus(a.rates[:, :heads] + a.bias) * a.scale
        a.betas[:] = a.rates[:, heads:].sigmoid()

    return Op(emit, naive)


@op
def gated_norm(dim: int, eps: float, dtype: torch.dtype) -> Op:
    """x and gates [tokens * heads, dim], weight [1, dim] -> RMSNorm(x) * silu(gates)."""
    element, rows = pypto_dtype(dtype), 2 * _ROWS

    def emit(
        x: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        gates: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, dim])
            normed = rms_normalize(rows_of(x, row, rows), eps) * weight
            out[row:, 0:] = pypto.cast(normed * silu(rows_of(gates, row, rows)), element)

    def naive(a: Arguments) -> None:
        a.out[:] = functional.rms_norm(a.x, [dim], a.weight[0], eps) * functional.silu(a.gates)

    return Op(emit, naive)
