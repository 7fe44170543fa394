"""The experts' matmuls, on rows sorted by expert. An expert with no rows is never read."""

import pypto
import torch
from pypto import DT_FP32, DT_INT8, DT_INT32, DYNAMIC, STATIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.int8 import rescaled
from zoo_core.ops.linear import Columns, gated, multiply, weight_block
from zoo_core.ops.tiles import Index, Tile, pypto_dtype, tuned


def _expert_rows(x: Tile, extents: Tile, expert: Index, offset: Index, count: int) -> Tile:
    valid = [(extents[1, expert] - offset).min(count), x.shape[1]]
    return pypto.view(x, [count, x.shape[1]], [extents[0, expert] + offset, 0], valid_shape=valid)


def expert_swiglu(width: int, inner: int, dtype: torch.dtype, limit: float | None) -> Kernel:
    """(sorted rows, stacked gates, stacked ups, extents) -> each row's expert's activation."""
    element, columns = pypto_dtype(dtype), Columns.widest(inner)

    @pypto.frontend.jit(**tuned())
    def expert_swiglu(
        x: pypto.Tensor([DYNAMIC, width], element),
        gates: pypto.Tensor([STATIC, width], element),
        ups: pypto.Tensor([STATIC, width], element),
        extents: pypto.Tensor([2, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, inner], element),
        tile_rows: int,
    ):
        for expert in pypto.loop(extents.shape[1]):
            for column in pypto.loop(0, inner, columns.block):
                for offset in pypto.loop(0, extents[1, expert], tile_rows):
                    rows = _expert_rows(x, extents, expert, offset, tile_rows)
                    block = (expert, inner, column, columns)
                    gate = multiply(rows, weight_block(gates, *block), columns)
                    up = multiply(rows, weight_block(ups, *block), columns)
                    out[extents[0, expert] + offset :, column:] = pypto.cast(
                        gated(gate, up, limit), element
                    )

    return expert_swiglu


def expert_down(width: int, inner: int, dtype: torch.dtype) -> Kernel:
    """(activations, stacked down projections, extents) -> each row's expert's output, in FP32."""
    element, columns = pypto_dtype(dtype), Columns.widest(width)

    @pypto.frontend.jit(**tuned())
    def expert_down(
        x: pypto.Tensor([DYNAMIC, inner], element),
        downs: pypto.Tensor([STATIC, inner], element),
        extents: pypto.Tensor([2, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for expert in pypto.loop(extents.shape[1]):
            for column in pypto.loop(0, width, columns.block):
                for offset in pypto.loop(0, extents[1, expert], tile_rows):
                    rows = _expert_rows(x, extents, expert, offset, tile_rows)
                    weights = weight_block(downs, expert, width, column, columns)
                    out[extents[0, expert] + offset :, column:] = multiply(rows, weights, columns)

    return expert_down


def _int8_product(
    x: list[Tile], stack: tuple[Tile, Tile], expert: Index, outputs: int, first: Index, by: Columns
) -> Tile:
    product = multiply(x[0], weight_block(stack[0], expert, outputs, first, by), by)
    return rescaled(product, x[1], stack[1], expert * outputs + first)


def int8_expert_swiglu(width: int, inner: int, dtype: torch.dtype, limit: float | None) -> Kernel:
    """`expert_swiglu`, with codes and scales in place of the rows and of each stack."""
    element, columns = pypto_dtype(dtype), Columns.widest(inner)

    @pypto.frontend.jit(**tuned())
    def int8_expert_swiglu(
        x: pypto.Tensor([DYNAMIC, width], DT_INT8),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        gates: pypto.Tensor([STATIC, width], DT_INT8),
        gate_scales: pypto.Tensor([1, STATIC], DT_FP32),
        ups: pypto.Tensor([STATIC, width], DT_INT8),
        up_scales: pypto.Tensor([1, STATIC], DT_FP32),
        extents: pypto.Tensor([2, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, inner], element),
        tile_rows: int,
    ):
        for expert in pypto.loop(extents.shape[1]):
            for column in pypto.loop(0, inner, columns.block):
                for offset in pypto.loop(0, extents[1, expert], tile_rows):
                    place = (extents, expert, offset, tile_rows)
                    rows = [_expert_rows(x, *place), _expert_rows(x_scales, *place)]
                    block = (expert, inner, column, columns)
                    gate = _int8_product(rows, (gates, gate_scales), *block)
                    up = _int8_product(rows, (ups, up_scales), *block)
                    out[extents[0, expert] + offset :, column:] = pypto.cast(
                        gated(gate, up, limit), element
                    )

    return int8_expert_swiglu


def int8_expert_down(width: int, inner: int) -> Kernel:
    """`expert_down`, with codes and scales in place of the activations and of the stack."""
    columns = Columns.widest(width)

    @pypto.frontend.jit(**tuned())
    def int8_expert_down(
        x: pypto.Tensor([DYNAMIC, inner], DT_INT8),
        x_scales: pypto.Tensor([DYNAMIC, 1], DT_FP32),
        downs: pypto.Tensor([STATIC, inner], DT_INT8),
        scales: pypto.Tensor([1, STATIC], DT_FP32),
        extents: pypto.Tensor([2, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for expert in pypto.loop(extents.shape[1]):
            for column in pypto.loop(0, width, columns.block):
                for offset in pypto.loop(0, extents[1, expert], tile_rows):
                    place = (extents, expert, offset, tile_rows)
                    rows = [_expert_rows(x, *place), _expert_rows(x_scales, *place)]
                    out[extents[0, expert] + offset :, column:] = _int8_product(
                        rows, (downs, scales), expert, width, column, columns
                    )

    return int8_expert_down
