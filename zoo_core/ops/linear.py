"""Projections. Weights are [out, in], as checkpoints store them; products accumulate in FP32."""

from dataclasses import dataclass

import pypto
import torch
from pypto import DT_FP32, DT_INT8, DYNAMIC
from torch import Tensor

from zoo_core.ops.activations import ACTIVATIONS, Activation, gated, naive_gated, soft_cap
from zoo_core.ops.chip import CUBE_CORES
from zoo_core.ops.compat import forwarding
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import (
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
)

__all__ = ["grouped_linear", "linear", "swiglu"]

_WIDEST_TASK = 256  # with 128 rows, all of the 128 KB accumulator
_NARROWEST_TASK = 64  # below this a task reloads more activations than it loads weights
_BLOCK_WEIGHTS = 2**22
_TASKS_OF_A_MATRIX = 4
_TILINGS = {"task_columns": (128, 192, 256), "tasks_per_body": (2, 4, 8)}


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
    def of(
        cls, inputs: int, outputs: int, task: int | None = None, tasks: int | None = None
    ) -> "Columns":
        waves = ceil_div(outputs, CUBE_CORES * _WIDEST_TASK)
        task = task or max(round_up(ceil_div(outputs, CUBE_CORES * waves), 16), _NARROWEST_TASK)
        task = min(task, round_up(outputs, 16))
        count, most = ceil_div(outputs, task), min(_BLOCK_WEIGHTS // (task * inputs), CUBE_CORES)
        tasks = tasks or ceil_div(count, ceil_div(count, max(1, most)))  # in equal blocks
        return cls(task, min(task * tasks, outputs))

    @classmethod
    def widest(cls, inputs: int, outputs: int) -> "Columns":
        """For one of many matrices, which fill the cores between them. Their loop bodies are
        larger, since a stitch holds only 128 of those.
        """
        task = min(_WIDEST_TASK, round_up(outputs, 16))
        most = min(max(1, _BLOCK_WEIGHTS // (task * inputs)), _TASKS_OF_A_MATRIX)
        tasks = max(n for n in range(1, most + 1) if ceil_div(outputs, task) % n == 0)
        return cls(task, min(task * tasks, outputs))


def multiply(x: Tile, weights: Tile, columns: Columns) -> Tile:
    """x @ weights.T, for one block of weights. Leaves the vector tile set for the product."""
    rows, depth = x.shape
    set_cube_tile(rows, depth, columns.task, x.dtype)
    set_vector_tile([rows, columns.task])
    if x.dtype == DT_INT8:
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


def rescaled(product: Tile, token_scales: Tile, weight_scales: Tile, first: Index) -> Tile:
    """A block of a product of INT8 codes, whose weights' scales start at `first`."""
    return product * token_scales * _for_block(weight_scales, product, first)


def _for_block(vector: Tile, block: Tile, first: Index) -> Tile:
    """The entries of a row vector that go with a block's columns."""
    shape, valid = [1, block.shape[1]], [1, block.valid_shape[1]]
    return pypto.view(vector, shape, [0, first], valid_shape=valid)


def _dequantized(product: Tile, x_scales: Tile, scales: Tile, row: Index, column: Index) -> Tile:
    if scales is None:
        return product
    return rescaled(product, rows_of(x_scales, row, product.shape[0]), scales, column)


def naive_product(
    x: Tensor, weight: Tensor, x_scales: Tensor | None = None, scales: Tensor | None = None
) -> Tensor:
    x, bands = x.float(), torch.split(weight, 1024)  # a whole LM head in FP32 would take gigabytes
    product = torch.cat([x @ band.float().T for band in bands], -1)
    return product if x_scales is None or scales is None else product * x_scales * scales


@op
def linear(
    inputs: int,
    outputs: int,
    dtype: torch.dtype,
    *,
    int8: bool = False,
    bias: bool = False,
    residual: bool = False,
    activation: Activation | None = None,
    softcap: float | None = None,
    task_columns: int | None = None,
    tasks_per_body: int | None = None,
) -> Op:
    """x [tokens, inputs], weight [outputs, inputs] -> x @ weight.T [tokens, outputs], in FP32.

    With `int8`, x and the weight are codes, and each is followed by its scales, [tokens, 1] and
    [1, outputs]. Then come the `bias` [1, outputs] and the `residual` [tokens, outputs] to add.
    With an `activation`, the result is in `dtype`, ready for the next projection.
    """
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs, task_columns, tasks_per_body)
    operand = DT_INT8 if int8 else element

    def emit(
        x: pypto.Tensor([DYNAMIC, inputs], operand),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32) if int8 else None,
        weight: pypto.Tensor([outputs, inputs], operand),
        scales: pypto.Tensor([1, outputs], DT_FP32) if int8 else None,
        biases: pypto.Tensor([1, outputs], DT_FP32) if bias else None,
        stream: pypto.Tensor([DYNAMIC, outputs], DT_FP32) if residual else None,
        out: pypto.Tensor([DYNAMIC, outputs], element if activation else DT_FP32),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                y = project(rows_of(x, row, tile_rows), weight, column, columns)
                y = _dequantized(y, x_scales, scales, row, column)
                if bias:
                    y = y + _for_block(biases, y, column)
                if softcap:
                    y = soft_cap(y, softcap)
                if residual:
                    y = y + pypto.view(stream, [tile_rows, columns.block], [row, column])
                if activation:
                    y = pypto.cast(ACTIVATIONS[activation][0](y), element)
                out[row:, column:] = y

    def naive(a: Arguments) -> None:
        y = naive_product(a.x, a.weight, a.x_scales, a.scales)
        y = y + a.biases if bias else y
        y = softcap * (y / softcap).tanh() if softcap else y
        y = y + a.stream if residual else y
        a.out[:] = ACTIVATIONS[activation][1](y) if activation else y

    return Op(emit, naive, tilings=_TILINGS)


@op
def swiglu(
    inputs: int,
    outputs: int,
    dtype: torch.dtype,
    limit: float | None = None,
    *,
    int8: bool = False,
    bias: bool = False,
    activation: Activation = "silu",
    task_columns: int | None = None,
    tasks_per_body: int | None = None,
) -> Op:
    """x [tokens, inputs], gate and up [outputs, inputs] -> out [tokens, outputs], in `dtype`.

    out = activation(x @ gate.T) * (x @ up.T). `limit` clamps the gate from above, and the other
    product on both sides. With `int8`, each input is followed by its scales, as in `linear`.
    With `bias`, each matrix is then followed by its bias [1, outputs].
    """
    element, columns = pypto_dtype(dtype), Columns.of(inputs, outputs, task_columns, tasks_per_body)
    operand = DT_INT8 if int8 else element

    def emit(
        x: pypto.Tensor([DYNAMIC, inputs], operand),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32) if int8 else None,
        gate: pypto.Tensor([outputs, inputs], operand),
        gate_scales: pypto.Tensor([1, outputs], DT_FP32) if int8 else None,
        gate_biases: pypto.Tensor([1, outputs], DT_FP32) if bias else None,
        up: pypto.Tensor([outputs, inputs], operand),
        up_scales: pypto.Tensor([1, outputs], DT_FP32) if int8 else None,
        up_biases: pypto.Tensor([1, outputs], DT_FP32) if bias else None,
        out: pypto.Tensor([DYNAMIC, outputs], element),
        tile_rows: int,
    ):
        for column in pypto.loop(0, outputs, columns.block):
            for row in pypto.loop(0, x.shape[0], tile_rows):
                rows = rows_of(x, row, tile_rows)
                gates = project(rows, gate, column, columns)
                gates = _dequantized(gates, x_scales, gate_scales, row, column)
                ups = project(rows, up, column, columns)
                ups = _dequantized(ups, x_scales, up_scales, row, column)
                if bias:
                    gates = gates + _for_block(gate_biases, gates, column)
                    ups = ups + _for_block(up_biases, ups, column)
                out[row:, column:] = pypto.cast(gated(gates, ups, limit, activation), element)

    def naive(a: Arguments) -> None:
        gates = naive_product(a.x, a.gate, a.x_scales, a.gate_scales)
        ups = naive_product(a.x, a.up, a.x_scales, a.up_scales)
        if bias:
            gates, ups = gates + a.gate_biases, ups + a.up_biases
        a.out[:] = naive_gated(gates, ups, limit, activation)

    return Op(emit, naive, tilings=_TILINGS)


@op
def grouped_linear(groups: int, inputs: int, outputs: int, dtype: torch.dtype) -> Op:
    """Multiply each group of x's columns by its own matrix. The result is in `dtype`.

    x [tokens, groups * inputs], weights [groups * outputs, inputs] -> [tokens, groups * outputs].
    """
    element = pypto_dtype(dtype)
    columns = Columns.widest(inputs, outputs) if groups > 1 else Columns.of(inputs, outputs)

    def emit(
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
                    set_cube_tile(tile_rows, inputs, columns.task, element)
                    set_vector_tile([tile_rows, columns.task])
                    # The cube rounds its FP32 sum as it stores it, which saves a vector task.
                    product = pypto.matmul(rows, block, element, b_trans=True)
                    out[row:, group * outputs + column :] = product

    def naive(a: Arguments) -> None:
        x, weights = a.x.view(-1, groups, inputs).float(), a.weights.view(groups, outputs, inputs)
        a.out[:] = torch.einsum("tgi,goi->tgo", x, weights.float()).flatten(1)

    return Op(emit, naive)


__getattr__ = forwarding(__name__, "linear_residual")
