"""`quantize` and `dequantize`, since 0.2.1. Each row has its own scale and zero point."""

import torch
from torch import Tensor

from zoo_ascend.emu.memory import fit
from zoo_ascend.emu.opcodes.table import Function, opcode
from zoo_ascend.graph.ir import Op


def _by_row(values: Tensor, x: Tensor) -> Tensor:
    """PyPTO transposes for the other axis."""
    rows = values if values.dim() < x.dim() else values[..., 0]
    return fit(rows, x.shape[:-1])[..., None]


@opcode("QUANTIZE_SYM", "QUANTIZE_ASYM")
def _quantize(op: Op) -> Function:
    limits = torch.iinfo(dtype := op.outputs[0].dtype)

    def run(x: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> Tensor:
        scaled = x * _by_row(scales, x) + (0 if zero_points is None else _by_row(zero_points, x))
        return scaled.round().clamp(limits.min, limits.max).to(dtype)

    return run


@opcode("DEQUANTIZE")
def _dequantize(op: Op) -> Function:
    """As the card's `tileop/vector/dequantize.h`. The docs and the interpreter each differ."""
    return lambda x, scales, zero_points: (x - _by_row(zero_points, x)) * _by_row(scales, x)
