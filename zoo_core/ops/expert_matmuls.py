"""The experts' matmuls, on rows sorted by expert. An expert with no rows is never read.

`starts` and `counts` [1, experts] hold each expert's first row and its number of rows. A stack
holds the experts' matrices one below another. With `int8`, the rows and each stack are codes, and
each is followed by its scales, as in `linear`. With `bias`, a stack is then followed by its biases
[1, experts * outputs].
"""

from collections.abc import Iterable, Iterator

import pypto
import torch
from pypto import DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC
from torch import Tensor

from zoo_core.ops.activations import Activation, GatedActivation, gated, naive_gated
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.linear import Columns, multiply, naive_product, rescaled, weight_block
from zoo_core.ops.tiles import Index, Tile, jit_options, pypto_dtype

__all__ = ["expert_down", "expert_swiglu", "grouped_matmul"]


_EXPERTS_IN_A_STITCH = 32


def _in_short_stitches(count: int) -> Iterator[Index]:
    """The cores wait until a launch's first long stitch is built, so each holds few experts."""
    for first in pypto.loop(0, count, _EXPERTS_IN_A_STITCH):
        end = (first + _EXPERTS_IN_A_STITCH).min(count)
        yield from pypto.loop(first, end, submit_before_loop=True)


def _blocks(
    x: Tile,
    x_scales: Tile,
    starts: Tile,
    counts: Tile,
    experts: Iterable[Index],
    outputs: int,
    tile_rows: int,
) -> Iterator[tuple[list[Tile], Index, Index, Index]]:
    """The loops: a tile of an expert's rows and their scales, the expert, a row and a column."""
    for expert in experts:
        for column in pypto.loop(0, outputs, Columns.widest(x.shape[1], outputs).block):
            for offset in pypto.loop(0, counts[0, expert], tile_rows):
                row, count = starts[0, expert] + offset, counts[0, expert] - offset
                rows = [
                    pypto.view(
                        t,
                        [tile_rows, t.shape[1]],
                        [row, 0],
                        valid_shape=[count.min(tile_rows), t.shape[1]],
                    )
                    for t in (x, x_scales)
                    if t is not None
                ]
                yield rows, expert, row, column


def _product(
    rows: list[Tile],
    stack: Tile,
    scales: Tile,
    biases: Tile,
    expert: Index,
    outputs: int,
    first: Index,
) -> Tile:
    columns = Columns.widest(stack.shape[1], outputs)
    product = multiply(rows[0], weight_block(stack, expert, outputs, first, columns), columns)
    if scales is not None:
        product = rescaled(product, rows[1], scales, expert * outputs + first)
    if biases is None:
        return product
    shape, valid = [1, product.shape[1]], [1, product.valid_shape[1]]
    return product + pypto.view(biases, shape, [0, expert * outputs + first], valid_shape=valid)


def _naive_products(
    a: Arguments, stack: Tensor, scales: Tensor | None, biases: Tensor | None
) -> Iterator[tuple[slice, Tensor]]:
    outputs = a.out.shape[1]
    for expert, (first, count) in enumerate(torch.cat([a.starts, a.counts]).T.tolist()):
        rows, own = slice(first, first + count), slice(expert * outputs, (expert + 1) * outputs)
        both = (None, None) if scales is None else (a.x_scales[rows], scales[:, own])
        if count:
            product = naive_product(a.x[rows], stack[own], *both)
            yield rows, product if biases is None else product + biases[:, own]


@op
def expert_swiglu(
    width: int,
    inner: int,
    dtype: torch.dtype,
    limit: float | None,
    int8: bool = False,
    *,
    bias: bool = False,
    activation: Activation | GatedActivation = "silu",
) -> Op:
    """x [rows, width], gates and ups [experts * inner, width], starts, counts -> out [rows, inner].

    Each row gets its own expert's `swiglu`, in `dtype`.
    """
    element = pypto_dtype(dtype)
    operand = DT_INT8 if int8 else element

    def emit(
        x: pypto.Tensor([DYNAMIC, width], operand),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32) if int8 else None,
        gates: pypto.Tensor([STATIC, width], operand),
        gate_scales: pypto.Tensor([1, STATIC], DT_FP32) if int8 else None,
        gate_biases: pypto.Tensor([1, STATIC], DT_FP32) if bias else None,
        ups: pypto.Tensor([STATIC, width], operand),
        up_scales: pypto.Tensor([1, STATIC], DT_FP32) if int8 else None,
        up_biases: pypto.Tensor([1, STATIC], DT_FP32) if bias else None,
        starts: pypto.Tensor([1, STATIC], DT_INT32),
        counts: pypto.Tensor([1, STATIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, inner], element),
        tile_rows: int,
    ):
        sorted_rows = x, x_scales, starts, counts, _in_short_stitches(starts.shape[1])
        for rows, expert, row, column in _blocks(*sorted_rows, inner, tile_rows):
            gate = _product(rows, gates, gate_scales, gate_biases, expert, inner, column)
            up = _product(rows, ups, up_scales, up_biases, expert, inner, column)
            out[row:, column:] = pypto.cast(gated(gate, up, limit, activation), element)

    def naive(a: Arguments) -> None:
        ups = _naive_products(a, a.ups, a.up_scales, a.up_biases)
        for rows, gate in _naive_products(a, a.gates, a.gate_scales, a.gate_biases):
            a.out[rows] = naive_gated(gate, next(ups)[1], limit, activation)

    return Op(emit, naive)


@op
def grouped_matmul(
    width: int, inner: int, dtype: torch.dtype, int8: bool = False, *, bias: bool = False
) -> Op:
    """x [rows, inner], downs [experts * width, inner], starts, counts -> FP32 [rows, width].

    Each row is multiplied by its own expert's matrix, which may be a gate or an up as well.
    """
    operand = DT_INT8 if int8 else pypto_dtype(dtype)

    def emit(
        x: pypto.Tensor([DYNAMIC, inner], operand),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32) if int8 else None,
        downs: pypto.Tensor([STATIC, inner], operand),
        scales: pypto.Tensor([1, STATIC], DT_FP32) if int8 else None,
        biases: pypto.Tensor([1, STATIC], DT_FP32) if bias else None,
        starts: pypto.Tensor([1, STATIC], DT_INT32),
        counts: pypto.Tensor([1, STATIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        sorted_rows = x, x_scales, starts, counts, pypto.loop(starts.shape[1])
        for rows, expert, row, column in _blocks(*sorted_rows, width, tile_rows):
            out[row:, column:] = _product(rows, downs, scales, biases, expert, width, column)

    def naive(a: Arguments) -> None:
        for rows, product in _naive_products(a, a.downs, a.scales, a.biases):
            a.out[rows] = product

    columns = Columns.widest(inner, width)
    return Op(emit, naive, jit_options(cube_merge=columns.block // columns.task))


expert_down = grouped_matmul  # its released name
