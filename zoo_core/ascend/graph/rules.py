"""The 910B's documented limits that neither PyPTO's tracer nor its compiler enforces."""

import math
from collections.abc import Iterator

import torch

from zoo_core.ascend.graph.ir import Graph, Op
from zoo_core.errors import KernelError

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
        ("GATHER_ELEMENT INDEX_ADD INDEX_OUTCAST", _NUMBERS),
        ("GATHER SIGN SIGNBIT TRIUL", {*_NUMBERS, _I8}),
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
_REDUCTION_TILE_BYTES = 64 * 1024
_REDUCTION_TILE_ROWS = 255
_TOP_K_TILE_BYTES = 22 * 1024
_WHOLE_AXIS = ("GATHER_ELEMENT", "SCATTER", "SCATTER_ELEMENT", "INDEX_ADD")


def enforce_rules(graph: Graph) -> None:
    """Raise with every rule that the kernel breaks, each with its file and line."""
    ops = (op for body in graph.bodies() for op in body.ops if op.inputs)
    found = (f"{op.location}: {problem}" for op in ops for problem in _problems(op))
    if broken := "; ".join(dict.fromkeys(found)):
        raise KernelError(f"kernel {graph.name} would not run on the card: {broken}")


def _problems(op: Op) -> Iterator[str]:
    operand, result = op.inputs[0], op.outputs[0].dtype if op.outputs else None
    if operand.dtype not in _OPERAND_TYPES.get(op.opcode, {operand.dtype}):
        yield f"the 910B has no {op.opcode} of {operand.dtype}"
    if op.opcode == "CAST" and result not in {operand.dtype, *_CASTS.get(operand.dtype, ())}:
        yield f"the 910B has no cast from {operand.dtype} to {result}"
    if math.prod(map(abs, operand.shape)) > _MOST_ELEMENTS:
        yield f"a tensor must have under 2^31 elements, and {list(operand.shape)} has more"
    tile: list[int] = op.attrs.get("vector_tile") or []
    if len(tile) != len(operand.shape):
        return  # the compiler refuses this one
    used = [min(t, size) if size > 0 else t for t, size in zip(tile, operand.shape, strict=True)]
    if op.opcode.startswith("ROW"):
        if math.prod(used) * operand.dtype.itemsize > _REDUCTION_TILE_BYTES:
            yield f"a reduction's tile must be at most 64 KB, and {used} is more"
        if len(used) > 1 and used[-2] > _REDUCTION_TILE_ROWS:
            yield f"a reduction's tile must have at most 255 rows, not {used[-2]}"
    if op.opcode == "TOPK" and (tile[-1] % 8 or used[-1] * 4 >= _TOP_K_TILE_BYTES):
        yield f"a topk tile must be a multiple of 32 bytes and under 22 KB, not {tile[-1] * 4}"
    axis = -1 if op.opcode == "INDEX_OUTCAST" else op.attrs.get("axis", 0)
    if op.opcode in (*_WHOLE_AXIS, "INDEX_OUTCAST") and tile[axis] < operand.shape[axis]:
        yield f"the tile of {op.opcode} must span all {operand.shape[axis]} of axis {axis}"
