"""What kernels are written with: tile shapes for the 910B, and views of ragged tiles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import pypto
import torch

from zoo_core.ops import chip

__all__ = [
    "VECTOR_ROWS",
    "Index",
    "Tile",
    "ceil_div",
    "columns_of",
    "jit_options",
    "join",
    "last_axis",
    "one_task",
    "pypto_dtype",
    "round_up",
    "row_tile_height",
    "rows_of",
    "set_cube_tile",
    "set_vector_tile",
    "tile_rows_for",
    "to_fp32",
    "token_runs",
    "tuned",
    "unrolled",
    "whole_rows",
    "widest_task",
    "with_rows",
]

Tile: TypeAlias = Any
"""A pypto.Tensor inside a kernel."""
Index: TypeAlias = Any
"""An int, or a pypto.SymbolicScalar."""

VECTOR_ROWS = 16
"""Rows for a loop body of vector work, which gains nothing from more, and compiles slower."""
# In FP32. The vector buffer then holds an op's three operands, double-buffered.
VECTOR_TILE_ELEMENTS = chip.VECTOR_BUFFER_BYTES // 6 // 4
# Half of an L0 buffer, and under half of L1, so that the next tile loads while one is in use.
_L0_TILE_BYTES = chip.L0A_BYTES // 2
_L1_TILE_BYTES = chip.L1_BYTES * 3 // 8
_ACCUMULATOR_ELEMENTS = chip.L0C_BYTES // 4

# CANN 9.1's PyPTO may copy a concat's pieces in ops that are not part of `one_task`.
_COPIES_OUTSIDE_A_SCOPE = hasattr(pypto, "tanh") and not hasattr(pypto, "pil")
_PYPTO_DTYPES = {
    torch.bfloat16: pypto.DT_BF16,
    torch.float32: pypto.DT_FP32,
    torch.int32: pypto.DT_INT32,
    torch.int8: pypto.DT_INT8,
}


def pypto_dtype(dtype: torch.dtype) -> Any:
    """PyPTO's name for a torch dtype."""
    return _PYPTO_DTYPES[dtype]


def jit_options(
    *, cube_merge: int | None = None, cube_batch: int = 1, vector_batch: int | None = None
) -> dict[str, Any]:
    """Options for `pypto.frontend.jit`.

    Every task adds dependency edges, which cost more than a small task's work. So a few like
    vector tasks may become one, as may `cube_merge` matmuls that share an operand, and
    `cube_batch` matmuls or `vector_batch` vector tasks that only have the same shapes.
    """
    # The key -2 lets tasks merge though they share no operand.
    vector = {-2: 1, -1: vector_batch} if vector_batch else {-1: 4}
    passes = {"vec_nbuffer_setting": vector, "cube_nbuffer_setting": {-1: cube_batch}}
    if cube_merge:
        passes["cube_l1_reuse_setting"] = {-1: cube_merge}
    # Unless it is set, every tenth iteration of a loop waits so as to reuse the first one's memory.
    return {"runtime_options": {"stitch_function_max_num": 128}, "pass_options": passes}


tuned = jit_options  # its released name


@contextmanager
def one_task() -> Iterator[None]:
    """The vector ops within it stay in one task for each tile, apart from all other ops."""
    pypto.set_pass_options(sg_set_scope=1)
    yield
    pypto.set_pass_options(sg_set_scope=-1)


def ceil_div(a: int, b: int) -> int:
    """a / b, rounded up."""
    return -(-a // b)


def round_up(size: int, multiple: int) -> int:
    """The smallest multiple that is at least `size`."""
    return ceil_div(size, multiple) * multiple


def row_tile_height(width: int) -> int:
    """Rows for a loop body of vector work. A hub joins its tasks, so a matmul waits on one edge."""
    return VECTOR_ROWS


def token_runs(tokens: Index, tile_rows: int) -> Iterator[tuple[Index, int]]:
    """Loops for work on whole tokens of a 3-D tensor, which yield a first token and a count.

    Lowering misjudges a ragged tile that it has to split, so the last few tokens go one by one.
    """
    run = min(tile_rows // 4, VECTOR_ROWS)
    whole = tokens // run * run
    for first, end, count in (0, whole, run), (whole, tokens, 1):
        for token in pypto.loop(first, end, count):
            yield token, count


def unrolled(count: Index, by: int = 4) -> Iterator[Index]:
    """A loop from 0 with `by` iterations in a body, for work that is quicker than stitching."""
    whole = count // by * by
    for first in pypto.loop(0, whole, by):
        yield from (first + offset for offset in range(by))
    yield from pypto.loop(whole, count)


def tile_rows_for(rows: int) -> int:
    """A ragged tile costs the card as much as a full one, so few rows get a short one."""
    return 16 if rows <= 16 else 64 if rows <= 64 else 128


def set_vector_tile(
    shape: Sequence[int], elements: int = VECTOR_TILE_ELEMENTS, multiple: int = 16
) -> None:
    """Tile the vector ops that follow, for tensors of this shape: whole rows where they fit."""
    *outer, width = shape
    pieces = ceil_div(width, elements)
    tile = [round_up(ceil_div(width, pieces), multiple)]
    room = elements // tile[0]
    for size in reversed(outer):
        tile.insert(0, max(1, min(size, room, 128)))  # a sum takes at most 255 rows
        room //= tile[0]
    pypto.set_vec_tile_shapes(*tile)


def set_cube_tile(
    rows: int, depth: int, columns: int, dtype: Any, deepest: int | None = None
) -> None:
    """Tile the matmuls that follow: each task makes at most [rows, columns] of the product."""
    item = pypto.bytes_of(dtype)
    unit = max(chip.CUBE_EDGE, chip.BLOCK_BYTES // item)
    m, n = min(round_up(rows, 16), 128), round_up(columns, unit)
    n0 = max(size for size in range(unit, 257, unit) if n % size == 0)
    depth = min(depth, deepest or depth)
    whole = round_up(depth, unit)
    k0 = min(whole, _power_of_two_within(_L0_TILE_BYTES // (max(m, n0) * item)))
    # Every load pays a fixed cost, so the L1 tile is as deep as fits.
    fitting = _L1_TILE_BYTES // ((m + n) * item * k0)
    k1 = k0 * max(1, min(fitting, ceil_div(depth, k0)))
    # A short left operand stays in L1 whole, so a task waits for it on one dependency edge.
    left = round_up(depth, k0)
    beside = (chip.L1_BYTES // item - unit * left) // (2 * n * k0) * k0  # 16 rows pad to `unit`
    if m == 16 and 2 * beside >= k1:
        k1 = min(k1, beside)
    else:
        left = 0
    line = chip.L2_LINE_BYTES // item  # a load that ends within a line wastes the rest of it
    if line < k1 < depth:
        k1 -= k1 % max(line, k0)
    left = left or k1
    pypto.set_cube_tile_shapes([m, m], [k0, left, k1], [n0, n])


def widest_task(rows: int, columns: int) -> int:
    """How many of a product's columns one task can make: as many as the accumulator holds."""
    return min(columns, _ACCUMULATOR_ELEMENTS // round_up(rows, 16), 512)


def _power_of_two_within(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def rows_of(tensor: Tile, first: Index, count: int) -> Tile:
    """`count` rows from `first`; fewer are valid where the tensor ends sooner."""
    rest = list(tensor.shape[1:])
    return pypto.view(tensor, [count, *rest], [first] + [0] * len(rest))


def whole_rows(tensor: Tile, first: Index, count: int) -> Tile:
    """Rows that are known to be all there."""
    rest = list(tensor.shape[1:])
    return pypto.view(tensor, [count, *rest], [first] + [0] * len(rest), valid_shape=[count, *rest])


def columns_of(matrix: Tile, row: Index, rows: int, column: Index, columns: int) -> Tile:
    """As `rows_of`, for columns that are known to be all there."""
    valid = [(matrix.shape[0] - row).min(rows), columns]
    return pypto.view(matrix, [rows, columns], [row, column], valid_shape=valid)


def with_rows(tile: Tile, rows: Index) -> Tile:
    """Say again how many rows are valid, which a concat or a loop's carried value forgets."""
    shape = list(tile.shape)
    return pypto.view(tile, shape, [0] * len(shape), valid_shape=[rows, *shape[1:]])


def last_axis(tile: Tile, first: int, end: int) -> Tile:
    """tile[..., first:end]."""
    *outer, _ = tile.shape
    return pypto.view(tile, [*outer, end - first], [0] * len(outer) + [first])


def join(*tiles: Tile) -> Tile:
    """Concatenate on the last axis, keeping the valid rows."""
    if _COPIES_OUTSIDE_A_SCOPE:  # which makes a cycle, and crashes the compiler
        pypto.set_pass_options(sg_set_scope=-1)
    return with_rows(pypto.concat(list(tiles), -1), tiles[-1].valid_shape[0])


def to_fp32(tile: Tile) -> Tile:
    """The tile, cast to FP32."""
    return pypto.cast(tile, pypto.DT_FP32)
