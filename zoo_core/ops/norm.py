"""RMSNorm and LayerNorm."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC
from torch.nn import functional

from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import Tile, pypto_dtype, row_tile_height, rows_of, set_vector_tile

__all__ = ["layer_norm", "layer_normalize", "rms_norm", "rms_normalize"]


def rms_normalize(x: Tile, eps: float) -> Tile:
    """A tile over the root mean square of its last axis. PyPTO's rms_norm raises if ragged."""
    mean_square = pypto.sum(x * x, -1, keepdim=True) * (1.0 / x.shape[-1])
    return x / pypto.sqrt(mean_square + eps)


def layer_normalize(x: Tile, eps: float) -> Tile:
    """A tile with a mean of 0 and a variance of 1 along its last axis."""
    return rms_normalize(x - pypto.sum(x, -1, keepdim=True) * (1.0 / x.shape[-1]), eps)


@op
def rms_norm(
    width: int, eps: float, dtype: torch.dtype, residual: bool = False, bias: bool = False
) -> Op:
    """x [tokens, width], weight [1, width] -> RMSNorm(x) * weight [tokens, width], in `dtype`.

    Then come the `bias` [1, width] and the `residual` [tokens, width] to add.
    """
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    def emit(
        x: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weight: pypto.Tensor([1, width], DT_FP32),
        biases: pypto.Tensor([1, width], DT_FP32) if bias else None,
        stream: pypto.Tensor([DYNAMIC, width], DT_FP32) if residual else None,
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width])
            normed = rms_normalize(rows_of(x, row, rows), eps) * weight
            if bias:
                normed = normed + biases
            if residual:
                normed = normed + rows_of(stream, row, rows)
            out[row:, 0:] = pypto.cast(normed, element)

    def naive(a: Arguments) -> None:
        normed = functional.rms_norm(a.x, [width], a.weight[0], eps)
        normed = normed + a.biases if bias else normed
        a.out[:] = normed + a.stream if residual else normed

    return Op(emit, naive)


@op
def layer_norm(width: int, eps: float, dtype: torch.dtype) -> Op:
    """x [tokens, width], weight and bias [1, width] -> LayerNorm(x) [tokens, width], in `dtype`."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    def emit(
        x: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weight: pypto.Tensor([1, width], DT_FP32),
        bias: pypto.Tensor([1, width], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width])
            normed = layer_normalize(rows_of(x, row, rows), eps) * weight + bias
            out[row:, 0:] = pypto.cast(normed, element)

    def naive(a: Arguments) -> None:
        a.out[:] = functional.layer_norm(a.x, [width], a.weight[0], a.bias[0], eps)

    return Op(emit, naive)
