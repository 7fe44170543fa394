"""Projections. Weights are [out, in], as checkpoints store them; products accumulate in FP32."""

from dataclasses import dataclass

import pypto
import torch
from pypto import DT_FP32, DYNAMIC

from zoo_core.graph.call import Kernel
from zoo_core.ops.tiles import (
    CUBE_CORES,
    Index,
    Tile,
    ceil_div,
    pypto_dtype,
    round_up,
    rows_of,
    set_cube_tile,
    set_vector_tile,
)

_WIDEST_TASK = 256  # with 128 rows, all of the 128 KB accumulator
_NARROWEST_TASK = 64  # below this a task reloads more activations than it loads weights
_BLOCK_WEIGHTS = 2**20


@dataclass(frozen=True)
class Columns:
    """How a projection's outputs are shared out.

    A task makes `task` columns, chosen so that the tasks come in full waves of the cube cores.
    A loop iteration makes `block` columns: few, because PyPTO unrolls and compiles every task of
    a loop's body, but enough that a small matrix needs no loop.
    """

    task: int
    block: int

    @classmethod
    def of(cls, inputs: int, outputs: int) -> "Columns":
        waves = ceil_div(outputs, CUBE_CORES * _WIDEST_TASK)
        task = max(round_up(ceil_div(outputs, CUBE_CORES * waves), 16), _NARROWEST_TASK)
        task = min(task, round_up(outputs, 16))
        tasks = max(1, min(_BLOCK_WEIGHTS // (task * inputs), CUBE_CORES))
        return cls(task, min(task * tasks, outputs))


def project(x: Tile, weight: Tile, first: Index, columns: Columns) -> Tile:
    """x times one block of the weight's rows, from `first`. Leaves the vector tile set for it."""
    rows, depth = x.shape
    set_cube_tile(rows, depth, columns.task, x.dtype)
    set_vector_tile([rows, columns.task])
    return pypto.matmul(x, rows_of(weight, first, columns.block), DT_FP32, b_trans=True)


def silu(x: Tile) -> Tile:
    """PyPTO's own sigmoid raises on a ragged tile."""
    return x / (pypto.exp(x * -1.0) + 1.0)


def linear(inputs: int, outputs: int, dtype: torch.dtype) -> Kernel:
    """(x, weight) -> x @ weight.T, in FP32."""
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs)

    @pypto.frontend.jit()
    def linear(
        x: pypto.Tensor([DYNAMIC, inputs], element),
        weight: pypto.Tensor([outputs, inputs], element),
        out: pypto.Tensor([DYNAMIC, outputs], DT_FP32),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                out[row:, column:] = project(rows_of(x, row, tile_rows), weight, column, columns)

    return linear


def linear_residual(inputs: int, outputs: int, dtype: torch.dtype) -> Kernel:
    """(x, weight, residual FP32) -> residual + x @ weight.T, in FP32."""
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs)

    @pypto.frontend.jit()
    def linear_residual(
        x: pypto.Tensor([DYNAMIC, inputs], element),
        weight: pypto.Tensor([outputs, inputs], element),
        residual: pypto.Tensor([DYNAMIC, outputs], DT_FP32),
        out: pypto.Tensor([DYNAMIC, outputs], DT_FP32),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                product = project(rows_of(x, row, tile_rows), weight, column, columns)
                stream = pypto.view(residual, [tile_rows, columns.block], [row, column])
                out[row:, column:] = product + stream

    return linear_residual


def swiglu(inputs: int, outputs: int, dtype: torch.dtype) -> Kernel:
    """(x, gate, up) -> silu(x @ gate.T) * (x @ up.T), in `dtype`."""
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs)

    @pypto.frontend.jit()
    def swiglu(
        x: pypto.Tensor([DYNAMIC, inputs], element),
        gate: pypto.Tensor([outputs, inputs], element),
        up: pypto.Tensor([outputs, inputs], element),
        out: pypto.Tensor([DYNAMIC, outputs], element),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                rows = rows_of(x, row, tile_rows)
                gated = silu(project(rows, gate, column, columns))
                out[row:, column:] = pypto.cast(gated * project(rows, up, column, columns), element)

    return swiglu
