"""Making, padding and rearranging tiles."""

import torch
from torch import Tensor

from zoo_ascend.emu.memory import Shape, fit
from zoo_ascend.emu.opcodes.table import Function, opcode, scalar_of
from zoo_ascend.graph.ir import Op


@opcode("VEC_DUP")
def _full(op: Op) -> Function:
    value, dtype = scalar_of(op), op.outputs[0].dtype
    return lambda valid, value=value: torch.full(valid, value, dtype=dtype)


@opcode("RANGE")
def _range(op: Op) -> Function:
    start, step, dtype = scalar_of(op, "START"), scalar_of(op, "STEP"), op.outputs[0].dtype
    return lambda valid, *_: start + step * torch.arange(valid[0], dtype=dtype)


@opcode("EXPAND")
def _expand(op: Op) -> Function:
    declared = op.inputs[0].shape

    def run(x: Tensor, valid: Shape) -> Tensor:
        kept = tuple(1 if size == 1 else n for size, n in zip(declared, valid, strict=True))
        return fit(x, kept).expand(valid)

    return run


@opcode("FILLPAD")
def _fill_padding(op: Op) -> Function:
    value = scalar_of(op)
    return lambda x, valid: fit(x, valid, value)


@opcode("TRANSPOSE_VNCHWCONV", "TRANSPOSE_MOVEOUT", "TRANSPOSE_MOVEIN")
def _transpose(op: Op) -> Function:
    first, second = op.attrs["shape"]
    return lambda x: x.transpose(first, second)


@opcode("PERMUTE", "PERMUTE_ELEMENT")
def _permute(op: Op) -> Function:
    return lambda x: x.permute(op.attrs["perm"])


@opcode("PAD")
def _pad(op: Op) -> Function:
    right, bottom, value = op.attrs["pad_right"], op.attrs.get("pad_bottom", 0), scalar_of(op)
    return lambda x: torch.nn.functional.pad(x, (0, right, 0, bottom)[: 2 * x.dim()], value=value)


@opcode("TRIUL")
def _triangle(op: Op) -> Function:
    return torch.triu if op.attrs["is_upper"] else torch.tril


@opcode("GATHER_MASK_BUILDIN")
def _every_nth(op: Op) -> Function:
    patterns = [(0, 2), (1, 2), (0, 4), (1, 4), (2, 4), (3, 4), (0, 1)]
    first, step = patterns[op.attrs["patternMode"] - 1]
    return lambda x: x[..., first::step]
