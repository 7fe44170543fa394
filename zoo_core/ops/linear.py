"""Projections. Weights are [out, in], as checkpoints store them; products accumulate in FP32."""

from dataclasses import dataclass

import pypto
import torch
from pypto import DT_FP32, DYNAMIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.activations import silu
from zoo_core.ops.tiles import (
    CUBE_CORES,
    Index,
    Tile,
    ceil_div,
    columns_of,
    pypto_dtype,
    round_up,
    rows_of,
    set_cube_tile,
    set_vector_tile,
    to_fp32,
    tuned,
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

    @classmethod
    def widest(cls, outputs: int) -> "Columns":
        """For one of many matrices, which fill the cores between them."""
        return cls(min(_WIDEST_TASK, round_up(outputs, 16)), min(_WIDEST_TASK, outputs))


def multiply(x: Tile, weights: Tile, columns: Columns) -> Tile:
    """x @ weights.T, for one block of weights. Leaves the vector tile set for the product."""
    rows, depth = x.shape
    set_cube_tile(rows, depth, columns.task, x.dtype)
    set_vector_tile([rows, columns.task])
    if x.dtype == pypto.DT_INT8:
        return to_fp32(pypto.matmul(x, weights, pypto.DT_INT32, b_trans=True))
    return pypto.matmul(x, weights, DT_FP32, b_trans=True)


def project(x: Tile, weight: Tile, first: Index, columns: Columns) -> Tile:
    """x times one block of the weight's rows, from `first`."""
    return multiply(x, rows_of(weight, first, columns.block), columns)


def weight_block(stack: Tile, matrix: Index, outputs: int, first: Index, columns: Columns) -> Tile:
    """One block of one matrix, from a stack of matrices with `outputs` rows each."""
    whole = outputs % columns.block == 0
    valid = [columns.block if whole else (outputs - first).min(columns.block), stack.shape[1]]
    offsets = [matrix * outputs + first, 0]
    return pypto.view(stack, [columns.block, stack.shape[1]], offsets, valid_shape=valid)


def gated(gate: Tile, up: Tile, limit: float | None) -> Tile:
    """silu(gate) * up, clamped first if there is a limit."""
    if limit is not None:
        gate = pypto.minimum(gate, limit)
        up = pypto.maximum(pypto.minimum(up, limit), -limit)
    return silu(gate) * up


def linear(inputs: int, outputs: int, dtype: torch.dtype) -> Kernel:
    """(x, weight) -> x @ weight.T, in FP32."""
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs)

    @pypto.frontend.jit(**tuned())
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

    @pypto.frontend.jit(**tuned())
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


def swiglu(inputs: int, outputs: int, dtype: torch.dtype, limit: float | None = None) -> Kernel:
    """(x, gate, up) -> silu(x @ gate.T) * (x @ up.T), in `dtype`."""
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs)

    @pypto.frontend.jit(**tuned())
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
                product = gated(
                    project(rows, gate, column, columns), project(rows, up, column, columns), limit
                )
                out[row:, column:] = pypto.cast(product, element)

    return swiglu


def grouped_linear(groups: int, inputs: int, outputs: int, dtype: torch.dtype) -> Kernel:
    """(x, stacked weights) -> each group of x's columns times its own matrix, in `dtype`."""
    element = pypto_dtype(dtype)
    columns = Columns.widest(outputs) if groups > 1 else Columns.of(inputs, outputs)

    @pypto.frontend.jit(**tuned())
    def grouped_linear(
        x: pypto.Tensor([DYNAMIC, groups * inputs], element),
        weights: pypto.Tensor([groups * outputs, inputs], element),
        out: pypto.Tensor([DYNAMIC, groups * outputs], element),
        tile_rows: int,
    ):
        for group in pypto.loop(groups):
            for column in pypto.loop(0, outputs, columns.block):
                for row in pypto.loop(0, x.shape[0], tile_rows):
                    rows = columns_of(x, row, tile_rows, group * inputs, inputs)
                    block = weight_block(weights, group, outputs, column, columns)
                    product = pypto.cast(multiply(rows, block, columns), element)
                    out[row:, group * outputs + column :] = product

    return grouped_linear
