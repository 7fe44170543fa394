"""RMSNorm."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.tiles import (
    Tile,
    pypto_dtype,
    row_tile_height,
    rows_of,
    set_vector_tile,
    tuned,
)


def rms_normalize(x: Tile, eps: float) -> Tile:
    """Over the last axis, in FP32. PyPTO's own rms_norm raises on a ragged tile."""
    mean_square = pypto.sum(x * x, -1, keepdim=True) * (1.0 / x.shape[-1])
    return x / pypto.sqrt(mean_square + eps)


def rms_norm(width: int, eps: float, dtype: torch.dtype) -> Kernel:
    """(x FP32, weight FP32 [1, width]) -> the normalised rows, in `dtype`."""
    element, rows = pypto_dtype(dtype), row_tile_height(width)

    @pypto.frontend.jit(**tuned())
    def rms_norm(
        x: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weight: pypto.Tensor([1, width], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], element),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            set_vector_tile([rows, width])
            normed = rms_normalize(rows_of(x, row, rows), eps) * weight
            out[row:, 0:] = pypto.cast(normed, element)

    return rms_norm
