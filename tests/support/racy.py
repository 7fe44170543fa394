"""Pairs of kernels, for each way in which PyPTO 0.2.0 leaves two tasks unordered.

Each function returns a kernel and its arguments: one that races, or with `safe` its cured twin.
The lines that a finding must name end in "# first" and "# second".
"""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, Tensor

ROWS, WIDTH = 8, 64
jit = pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128})


def matrices(count, rows=ROWS):
    return [torch.randn(rows, WIDTH) for _ in range(count)]


def matrix(rows=ROWS):
    return Tensor([rows, WIDTH], DT_FP32)


def row(x, index):
    return pypto.view(x, [1, WIDTH], [index, 0])


def read_along_a_dynamic_axis(safe, rows=DYNAMIC):
    @jit
    def kernel(x: matrix(rows), middle: matrix(rows), out: matrix(rows)):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(x.shape[0]):
            middle[i:, 0:] = row(x, i) * 2.0  # first
        for i in pypto.loop(x.shape[0], submit_before_loop=safe):
            out[i:, 0:] = row(middle, i) + 1.0  # second

    return kernel, matrices(3)


def read_of_a_dynamic_local(safe):
    @jit
    def kernel(x: matrix(DYNAMIC), out: matrix(DYNAMIC)):
        pypto.set_vec_tile_shapes(1, WIDTH)
        middle = pypto.tensor([x.shape[0], WIDTH], DT_FP32)
        other = pypto.tensor([x.shape[0], WIDTH], DT_FP32)
        for i in pypto.loop(x.shape[0]):
            middle[i:, 0:] = row(x, i) * 2.0  # first
        for i in pypto.loop(x.shape[0], submit_before_loop=safe):
            other[i:, 0:] = row(middle, i) + 1.0  # second
        for i in pypto.loop(x.shape[0], submit_before_loop=True):
            out[i:, 0:] = row(other, i) + 1.0

    return kernel, matrices(2)


def write_after_read(safe):
    @jit
    def kernel(x: matrix(), state: matrix(), out: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            out[i:, 0:] = row(state, i) + 1.0  # first
        for i in pypto.loop(ROWS, submit_before_loop=safe):
            state[i:, 0:] = row(x, i) * 2.0  # second

    return kernel, matrices(3)


def write_after_write(safe):
    @jit
    def kernel(x: matrix(), out: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            out[i:, 0:] = row(x, i) * 0.0  # first
        for i in pypto.loop(2, submit_before_loop=safe):
            out[i:, 0:] = row(x, i) * 2.0  # second

    return kernel, matrices(2)


def two_arguments_on_one_buffer(safe):
    @jit
    def kernel(x: matrix(), written: matrix(), read: matrix(), out: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            written[i:, 0:] = row(x, i) * 2.0  # first
        for i in pypto.loop(ROWS, submit_before_loop=safe):
            out[i:, 0:] = row(read, i) + 1.0  # second

    x, shared, out = matrices(3)
    return kernel, [x, shared, shared, out]


def read_at_an_offset_that_a_core_computes(safe):
    @jit
    def kernel(x: matrix(), at: Tensor([1, 8], DT_INT32), middle: matrix(), out: matrix(1)):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            middle[i:, 0:] = row(x, i) * 2.0  # first
        for _ in pypto.loop(1, submit_before_loop=safe):
            later = at + 1
            out[0:, 0:] = row(middle, later[0, 0]) + 1.0  # second

    return kernel, [*matrices(1), torch.full((1, 8), 4).int(), *matrices(1), *matrices(1, 1)]


def _steered(safe, kernel):
    """Its safe twin reads a table that an earlier launch wrote."""
    tables = [torch.full((1, 8), 2).int() for _ in range(3)]
    return kernel, [*matrices(1), *tables[:2], tables[2 if safe else 1], *matrices(1)]


def table():
    return Tensor([1, 8], DT_INT32)


def loop_bound_from_the_same_launch(safe):
    @jit
    def kernel(x: matrix(), given: table(), written: table(), count: table(), out: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for _ in pypto.loop(1):
            written[0:, 0:] = given + 1  # first
        for i in pypto.loop(count[0, 0], submit_before_loop=True):  # second
            out[i:, 0:] = row(x, i) * 2.0

    return _steered(safe, kernel)


def offset_from_the_same_launch(safe):
    @jit
    def kernel(x: matrix(), given: table(), written: table(), at: table(), out: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for _ in pypto.loop(1):
            written[0:, 0:] = given + 1  # first
        for _ in pypto.loop(1, submit_before_loop=True):
            out[0:, 0:] = pypto.view(x, [1, WIDTH], [at[0, 0], 0]) * 2.0  # second

    return _steered(safe, kernel)


def branch_from_the_same_launch(safe):
    @jit
    def kernel(x: matrix(), given: table(), written: table(), flag: table(), out: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for _ in pypto.loop(1):
            written[0:, 0:] = given + 1  # first
        for i in pypto.loop(ROWS, submit_before_loop=True):  # second
            if flag[0, 0] > 2:
                out[i:, 0:] = row(x, i) * 2.0
            else:
                out[i:, 0:] = row(x, i) * 3.0

    return _steered(safe, kernel)


def loops_that_compile_to_the_same_code(safe):
    @jit
    def kernel(x: matrix(), a: matrix(), b: matrix(), state: matrix()):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            a[i:, 0:] = row(x, i) * 2.0
        for i in pypto.loop(ROWS):
            b[i:, 0:] = row(state, i) * 2.0  # first
        for i in pypto.loop(ROWS, submit_before_loop=safe):
            state[i:, 0:] = row(x, i) * 2.0  # second

    return kernel, matrices(4)


def iterations_that_write_one_row(safe):
    @jit
    def kernel(x: matrix(), out: matrix(1)):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            for _ in pypto.loop(1, submit_before_loop=safe):
                out[0:, 0:] = row(x, i) * 2.0  # first  # second

    return kernel, [*matrices(1), *matrices(1, 1)]


def scatter_after_gather(safe):
    @jit
    def kernel(x: matrix(), at: Tensor([1, ROWS], DT_INT32), cache: matrix(32), out: matrix()):
        pypto.set_vec_tile_shapes(ROWS, WIDTH)
        for _ in pypto.loop(1):
            out[0:, 0:] = pypto.index_select(cache, 0, pypto.reshape(at, [ROWS]))  # first
        for _ in pypto.loop(1, submit_before_loop=safe):
            cache.move(pypto.scatter_update(cache, -2, at, x))  # second

    return kernel, [*matrices(1), torch.arange(ROWS).int()[None], *matrices(1, 32), *matrices(1)]


def too_many_bodies_in_a_stitch(safe):
    @pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128 if safe else 256})  # first
    def kernel(x: matrix(DYNAMIC), out: matrix(DYNAMIC)):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(x.shape[0]):
            out[i:, 0:] = row(x, i) * 2.0

    return kernel, matrices(2, 300)


CASES = {
    read_along_a_dynamic_axis: ("read after write", "middle"),
    read_of_a_dynamic_local: ("read after write", "middle"),
    write_after_read: ("write after read", "state"),
    loops_that_compile_to_the_same_code: ("write after read", "state"),
    write_after_write: ("write after write", "out"),
    two_arguments_on_one_buffer: ("read after write", "written/read"),
    read_at_an_offset_that_a_core_computes: ("read after write", "middle"),
    loop_bound_from_the_same_launch: ("steering", "written/count"),
    offset_from_the_same_launch: ("steering", "written/at"),
    branch_from_the_same_launch: ("steering", "written/flag"),
    iterations_that_write_one_row: ("write after write", "out"),
    scatter_after_gather: ("write after read", "cache"),
    too_many_bodies_in_a_stitch: ("stitch overflow", ""),
}
