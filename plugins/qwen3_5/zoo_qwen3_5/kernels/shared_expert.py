"""The gate on the shared expert's output."""

import pypto
from pypto import DT_FP32, DYNAMIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.activations import sigmoid
from zoo_core.ops.tiles import row_tile_height, rows_of, set_vector_tile

_TILE_ELEMENTS = 4096  # two inputs and their temporaries are alive at once


@op
def add_shared_expert(width: int) -> Op:
    """shared [tokens, width], gates [tokens, 1], residual -> residual + sigmoid(gates) * shared."""
    rows = row_tile_height(width)

    def emit(
        shared: pypto.Tensor([DYNAMIC, width], DT_FP32),
        gates: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        residual: pypto.Tensor([DYNAMIC, width], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
    ):
        for row in pypto.loop(0, shared.shape[0], rows):
            set_vector_tile([rows, width], _TILE_ELEMENTS)
            gated = rows_of(shared, row, rows) * sigmoid(rows_of(gates, row, rows))
            out[row:, 0:] = gated + rows_of(residual, row, rows)

    def naive(a: Arguments) -> None:
        a.out[:] = a.residual + a.gates.sigmoid() * a.shared

    return Op(emit, naive)
