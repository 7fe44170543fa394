"""The 910B's documented limits that neither PyPTO's tracer nor its compiler enforces."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from zoo_ascend.graph.buffers import enforce_buffers
from zoo_ascend.graph.ir import Graph, Op
from zoo_core.errors import KernelError
from zoo_core.ops import chip

_F32, _F16, _BF16 = torch.float32, torch.float16, torch.bfloat16
_I8, _U8, _I16, _U16 = torch.int8, torch.uint8, torch.int16, torch.uint16
_I32, _U32, _I64 = torch.int32, torch.uint32, torch.int64
_FLOATS = {_F32, _F16, _BF16}
_NUMBERS = {*_FLOATS, _I16, _I32}

# The types that an opcode's first operand may have.
_OPERAND_TYPES = {
    opcode: allowed
    for opcodes, allowed in [
        ("TOPK ROWSUM_SINGLE ROWPROD_SINGLE", {_F32}),
        ("SORTUB EXPANDEXPDIF", {_F32, _F16}),
        ("ABS CMP CMPS COPYSIGN DIV DIVS EXP FILLPAD HYPOT LN LReLU MOD MODS PAD PRELU", _FLOATS),
        ("RECIPROCAL RELU ROWMAX_SINGLE ROWMIN_SINGLE RSQRT SQRT SCATTER SCATTER_ELEMENT", _FLOATS),
        ("ADD ADDS SUB SUBS MUL MULS MAXIMUM MAXS MINIMUM MINS NEG REM REMS REMRS", _NUMBERS),
        ("CEIL FLOOR ROUND TRUNC EXP2 EXPM1 CUM_SUM", _NUMBERS),
        ("GATHER_ELEMENT INDEX_ADD", _NUMBERS),
        # The docs of scatter_update omit INT8, but PyPTO's own models keep INT8 caches with it.
        ("GATHER SIGN SIGNBIT TRIUL INDEX_OUTCAST", {*_NUMBERS, _I8}),
        ("TRANSPOSE_VNCHWCONV TRANSPOSE_MOVEOUT GATHER_MASK_BUILDIN", {*_NUMBERS, _U16, _U32}),
        ("POW", {*_FLOATS, _I32}),
        ("A_MUL_B", {*_FLOATS, _I8}),
        ("BITWISEAND BITWISEANDS BITWISEOR BITWISEORS BITWISEXOR BITWISEXORS", {_I16, _U16}),
        ("BITWISELEFTSHIFT BITWISELEFTSHIFTS BITWISERIGHTSHIFT BITWISERIGHTSHIFTS", {_I16}),
        ("GCD GCDS", {_I8, _U8, _I16, _I32}),
    ]
    for opcode in opcodes.split()
}
_CASTS = {
    _F16: {_F32, _I32, _I16, _I8, _U8},
    _BF16: {_F32, _I32},
    _F32: {_BF16, _F16, _I16, _I32, _I64},
    _I32: {_F32, _F16, _I16, _I64},
    _I16: {_F32, _F16},
    _I64: {_F32, _I32},
    _I8: {_F16},
    _U8: {_F16},
}
_MOST_ELEMENTS = 2**31 - 1
_WHOLE_AXIS = ("GATHER_ELEMENT", "SCATTER", "SCATTER_ELEMENT", "INDEX_ADD")
_warned: dict[str, Any] = {}  # by file, so that Python shows each warning once


class KernelWarning(UserWarning):
    """A kernel does something doubtful, which may yet be right on the card."""


def warn(graph: Graph, location: str, problem: str) -> None:
    warn_at(location, f"kernel {graph.name}: {problem}")


def warn_at(location: str, text: str) -> None:
    file, _, line = location.rpartition(":")
    warnings.warn_explicit(
        text, KernelWarning, file, int(line), registry=_warned.setdefault(file, {})
    )


def enforce_rules(graph: Graph) -> None:
    """Raise with every rule that the kernel breaks, each with its file and line."""
    ops = [op for body in graph.bodies() for op in body.ops if op.inputs and op.outputs]
    for location, doubt in dict.fromkeys((op.location, d) for op in ops for d in _doubts(op)):
        warn(graph, location, doubt)
    found = (f"{op.location}: {problem}" for op in ops for problem in _problems(op))
    if broken := "; ".join(dict.fromkeys(found)):
        raise KernelError(f"kernel {graph.name} would not run on the card: {broken}")
    enforce_buffers(graph)


def _problems(op: Op) -> Iterator[str]:
    operand, result = op.inputs[0], op.outputs[0].dtype
    if operand.dtype not in _OPERAND_TYPES.get(op.opcode, {operand.dtype}):
        yield f"the 910B has no {op.opcode} of {operand.dtype}"
    if op.opcode == "CAST" and result not in {operand.dtype, *_CASTS.get(operand.dtype, ())}:
        yield f"the 910B has no cast from {operand.dtype} to {result}"
    if math.prod(map(abs, operand.shape)) > _MOST_ELEMENTS:
        yield f"a tensor must have under 2^31 elements, and {list(operand.shape)} has more"
    if not (used := _used_tile(op)):
        return
    if op.opcode.startswith("ROW") and len(used) > 1 and used[-2] > chip.REDUCTION_TILE_ROWS:
        yield f"a reduction's tile must have at most 255 rows, not {used[-2]}"
    tile = op.attrs["vector_tile"]
    axis = -1 if op.opcode == "INDEX_OUTCAST" else op.attrs.get("axis", 0)
    if op.opcode in (*_WHOLE_AXIS, "INDEX_OUTCAST") and tile[axis] < operand.shape[axis]:
        yield f"the tile of {op.opcode} must span all {operand.shape[axis]} of axis {axis}"


def _doubts(op: Op) -> Iterator[str]:
    """Rules of PyPTO's docs that the models which its makers ship for the 910B break."""
    if not (used := _used_tile(op)):
        return
    size = math.prod(used) * op.inputs[0].dtype.itemsize
    if op.opcode.startswith("ROW") and size > chip.REDUCTION_TILE_BYTES:
        yield f"PyPTO's docs want a reduction's tile to be at most 64 KB, and {used} is more"
    if op.opcode == "TOPK" and (width := op.attrs["vector_tile"][-1] * 4) % 32:
        yield f"PyPTO's docs want a topk tile to be a multiple of 32 bytes, not {width}"
    if op.opcode == "TOPK" and used[-1] * 4 >= chip.TOP_K_TILE_BYTES:
        yield f"PyPTO's docs want a topk tile to be under 22 KB, not {used[-1] * 4} bytes"


def _used_tile(op: Op) -> list[int]:
    """The vector tile, cut to the operand. Empty for a wrong rank, which the compiler refuses."""
    tile, shape = op.attrs.get("vector_tile") or [], op.inputs[0].shape
    if len(tile) != len(shape):
        return []
    return [min(t, size) if size > 0 else t for t, size in zip(tile, shape, strict=True)]
