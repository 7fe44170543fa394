"""A tile that overflows a buffer is refused from the traced graph, as the compiler refuses it."""

import pytest
import torch

from zoo_ascend.graph.buffers import enforce_buffers
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child
from zoo_ascend.graph.recording import record, trace
from zoo_core import ZooError
from zoo_core.errors import KernelError

# isort: split
import pypto

F32, BF16, INT8 = torch.float32, torch.bfloat16, torch.int8


def call_of(compute, *shapes, dtype, result=None):
    steps = [compute]

    @pypto.frontend.jit()
    def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):
        out[:] = steps[0](a, b)

    pairs = zip(shapes, (dtype, dtype, result or dtype), strict=True)
    return Call.bind(kernel, *(torch.empty(s, dtype=d, device="meta") for s, d in pairs))


def matmul(m, k, n, k0=None, dtype=BF16, tile=None):
    def compute(a, b):
        m0, n0 = tile or (m, n)
        pypto.set_cube_tile_shapes([m0, m0], [k0 or k, k], [n0, n0])
        return pypto.matmul(a, b, pypto.DT_INT32 if dtype == INT8 else pypto.DT_FP32, b_trans=True)

    result = torch.int32 if dtype == INT8 else F32
    return call_of(compute, (m, k), (n, k), (m, n), dtype=dtype, result=result)


def vector(rows, op, dtype=F32):
    def compute(a, b):
        pypto.set_vec_tile_shapes(rows, 512)
        return op(a, b)

    return call_of(compute, *[(rows, 512)] * 3, dtype=dtype)


# name: (a tiling that just fits, one that just does not, the message)
CASES = {
    "L0A": (matmul(128, 256, 16), matmul(144, 256, 16), "takes 72 KB, and L0A holds 64 KB"),
    "L0B": (matmul(16, 128, 256), matmul(16, 256, 256), "takes 128 KB, and L0B holds 64 KB"),
    "L0B pads INT8": (
        matmul(16, 448, 128, dtype=INT8, tile=(16, 160)),
        matmul(16, 448, 144, dtype=INT8, tile=(16, 160)),
        "448 x 160 takes 70 KB, and L0B",
    ),
    "L0C, with a tile past the matrix": (
        matmul(128, 64, 256, tile=(512, 512)),
        matmul(144, 64, 256, tile=(512, 512)),
        "144 KB, and L0C holds 128 KB",
    ),
    "L1": (matmul(16, 2048, 128, 256), matmul(16, 2304, 128, 256), "576 KB, and L1 holds 512 KB"),
    "in place": (vector(96, lambda a, _: a * 2.0), vector(97, lambda a, _: a * 2.0), "194 KB"),
    "two operands": (vector(48, lambda a, b: a + b), vector(49, lambda a, b: a + b), "196 KB"),
    "not in place": (vector(48, lambda a, _: a / 3.0), vector(49, lambda a, _: a / 3.0), "196 KB"),
    "BF16 is widened": (
        vector(64, lambda a, _: a * 2.0, BF16),
        vector(65, lambda a, _: a * 2.0, BF16),
        "195 KB, and the vector buffer holds 192 KB",
    ),
    "an unused result": (
        vector(96, lambda a, b: (a + b, a * 2.0)[1]),
        vector(96, lambda a, b: (a * 2.0, a + b)[1]),
        "ADD with a vector tile of .96, 512. takes 384 KB",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_overflow_is_refused_with_its_line(name):
    fits, overflows, message = CASES[name]
    enforce_buffers(trace(fits))
    with pytest.raises(KernelError, match=rf"test_buffers\.py:\d+: .*{message}"):
        enforce_buffers(trace(overflows))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_compiler_draws_the_same_line(name):
    fits, overflows, _ = CASES[name]
    run_in_child(lambda _: record(fits, "passes"), "compiling")
    with pytest.raises(ZooError, match="exceeds"):
        run_in_child(lambda _: record(overflows, "passes"), "compiling")
