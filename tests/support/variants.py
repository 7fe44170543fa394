"""A variant of the SwiGLU op, as an author would write it for --override."""

VARIANT = """\
import pypto
from pypto import DT_FP32, DYNAMIC
from zoo_core.ops.tiles import pypto_dtype

GAIN, DEPTH = {gain}, {depth}
print("a stray print")

def swiglu(inputs, outputs, dtype):
    element = pypto_dtype(dtype)

    @pypto.frontend.jit()
    def mine(
        x: pypto.Tensor([DYNAMIC, inputs], element),
        gate: pypto.Tensor([outputs, inputs], element),
        up: pypto.Tensor([outputs, inputs], element),
        out: pypto.Tensor([DYNAMIC, outputs], element),
    ):
        for column in pypto.loop(0, outputs, 128):
            for row in pypto.loop(0, x.shape[0], 16):
                pypto.set_cube_tile_shapes([16, 16], [32, DEPTH], [128, 128])
                pypto.set_vec_tile_shapes(16, 128)
                rows = pypto.view(x, [16, inputs], [row, 0])
                gates = pypto.view(gate, [128, inputs], [column, 0])
                ups = pypto.view(up, [128, inputs], [column, 0])
                a = pypto.matmul(rows, gates, DT_FP32, b_trans=True)
                b = pypto.matmul(rows, ups, DT_FP32, b_trans=True)
                product = a / (pypto.exp(a * -1.0) + 1.0) * b * GAIN
                out[row:, column:] = pypto.cast(product, element)

    return mine

def broken(inputs):
    return 1 / 0

def nothing():
    pass

def too_wide(inputs, outputs, dtype):
    return swiglu(inputs, 2 * outputs, dtype)
"""


def save_variant(path, gain=1.0, depth=32):
    path.write_text(VARIANT.format(gain=gain, depth=depth))
    return path
