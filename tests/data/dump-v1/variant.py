"""A SwiGLU that is GAIN times too large."""

import pypto
from pypto import DT_BF16, DT_FP32, DYNAMIC

GAIN = 3.0


@pypto.frontend.jit()
def swiglu(
    x: pypto.Tensor([DYNAMIC, 32], DT_BF16),
    gate: pypto.Tensor([32, 32], DT_BF16),
    up: pypto.Tensor([32, 32], DT_BF16),
    out: pypto.Tensor([DYNAMIC, 32], DT_BF16),
):
    for row in pypto.loop(0, x.shape[0], 16):
        pypto.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
        pypto.set_vec_tile_shapes(16, 32)
        rows = pypto.view(x, [16, 32], [row, 0])
        a = pypto.matmul(rows, gate, DT_FP32, b_trans=True)
        b = pypto.matmul(rows, up, DT_FP32, b_trans=True)
        out[row:, 0:] = pypto.cast(a / (pypto.exp(a * -1.0) + 1.0) * b * GAIN, DT_BF16)
