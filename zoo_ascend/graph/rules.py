"""The 910B's documented limits that neither PyPTO's tracer nor its compiler enforces."""

import math
from collections.abc import Iterator

import torch

from zoo_ascend.graph.adapter import history
from zoo_ascend.graph.buffers import enforce_buffers
from zoo_ascend.graph.findings import refusal, warn
from zoo_ascend.graph.ir import Graph, Op
from zoo_core.errors import Finding
from zoo_core.ops import chip

_F32, _F16, _BF16 = torch.float32, torch.float16, torch.bfloat16
_I8, _U8, _I16, _U16 = torch.int8, torch.uint8, torch.int16, torch.uint16
_I32, _U32, _I64 = torch.int32, torch.uint32, torch.int64
_FLOATS = {_F32, _F16, _BF16}
_NUMBERS = {*_FLOATS, _I16, _I32}
_SHORT = {_I8, _U8, _I16, _U16}


def _by_opcode(*rows: tuple[str, set[torch.dtype]]) -> dict[str, set[torch.dtype]]:
    return {opcode: dtypes for opcodes, dtypes in rows for opcode in opcodes.split()}


# The types that an opcode's first operand may have.
_OPERAND_TYPES = _by_opcode(
    ("TOPK ROWPROD_SINGLE", {_F32}),
    ("SORTUB EXPANDEXPDIF ROWSUM_SINGLE", {_F32, _F16}),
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
    # 0.2.0's docs omit the 8-bit types, but they give right results on a card.
    ("BITWISEAND BITWISEANDS BITWISEOR BITWISEORS BITWISEXOR BITWISEXORS", _SHORT),
    ("BITWISELEFTSHIFT BITWISELEFTSHIFTS BITWISERIGHTSHIFT BITWISERIGHTSHIFTS", {_I16}),
    ("GCD GCDS", {_I8, _U8, _I16, _I32}),
)
# Those that the docs of CANN 9.1 add for this chip.
_TYPES_SINCE_9_1 = _by_opcode(
    ("TOPK", _FLOATS),
    ("ROWSUM_SINGLE", {_BF16, _I16, _I32}),
    ("ROWMAX_SINGLE ROWMIN_SINGLE ROWPROD_SINGLE RELU", {_I16, _I32}),
    ("FILLPAD PAD GATHER TRANSPOSE_VNCHWCONV TRANSPOSE_MOVEOUT", {*_SHORT, _I32, _U32}),
    ("SCATTER SCATTER_ELEMENT POW", {_I8, _U8, _I16, _I32}),
    ("INDEX_ADD", {_I8}),
    ("BITWISELEFTSHIFT BITWISELEFTSHIFTS BITWISERIGHTSHIFT BITWISERIGHTSHIFTS", {_U16}),
)
# The types that lose least come first, so that a remedy goes by way of them.
_CASTS = {
    _F16: (_F32, _I32, _I16, _I8, _U8),
    _BF16: (_F32, _I32),
    _F32: (_F16, _BF16, _I32, _I16, _I64),
    _I32: (_F32, _F16, _I16, _I64),
    _I16: (_F32, _F16),
    _I64: (_F32, _I32),
    _I8: (_F16,),
    _U8: (_F16,),
}
_SMALLER = "Give pypto.set_vec_tile_shapes a smaller tile."
_MOST_ELEMENTS = 2**31 - 1
_WHOLE_AXIS = ("GATHER_ELEMENT", "SCATTER", "SCATTER_ELEMENT", "INDEX_ADD")


def enforce_rules(graph: Graph) -> None:
    """Raise with every rule that the kernel breaks, each with its file and line."""
    ops = [op for body in graph.bodies() for op in body.ops if op.inputs and op.outputs]
    for doubt in dict.fromkeys(Finding("rule", op.location, *d) for op in ops for d in _doubts(op)):
        warn(graph.name, doubt)
    if broken := [Finding("rule", op.location, *rule) for op in ops for rule in _problems(op)]:
        raise refusal(f"kernel {graph.name} would not run on the card:", broken)
    enforce_buffers(graph)


def _problems(op: Op) -> Iterator[tuple[str, str]]:
    """Each with its remedy."""
    operand, result = op.inputs[0], op.outputs[0].dtype
    allowed = _OPERAND_TYPES.get(op.opcode, {operand.dtype})
    since_9_1 = operand.dtype in _TYPES_SINCE_9_1.get(op.opcode, ())
    if operand.dtype not in allowed and (history.lacks("9.1") or not since_9_1):
        later = f" before {history.named('9.1')}" if since_9_1 else ""
        yield (
            f"the 910B has no {op.opcode} of {operand.dtype}{later}",
            f"Cast the operand to {_F32 if _F32 in allowed else _one_of(allowed)}.",
        )
    if op.opcode == "CAST" and result not in {operand.dtype, *_CASTS.get(operand.dtype, ())}:
        yield (
            f"the 910B has no cast from {operand.dtype} to {result}",
            _steps_of_a_cast(operand.dtype, result),
        )
    if math.prod(map(abs, operand.shape)) > _MOST_ELEMENTS:
        yield (
            f"a tensor must have under 2^31 elements, and {list(operand.shape)} has more",
            "Pass it in parts, as several arguments.",
        )
    if not _used_tile(op):
        return
    tile = op.attrs["vector_tile"]
    axis = -1 if op.opcode == "INDEX_OUTCAST" else op.attrs.get("axis", 0)
    if op.opcode in (*_WHOLE_AXIS, "INDEX_OUTCAST") and tile[axis] < operand.shape[axis]:
        yield (
            f"the tile of {op.opcode} must span all {operand.shape[axis]} of axis {axis}",
            "Give pypto.set_vec_tile_shapes that size on that axis.",
        )


def _one_of(dtypes: set[torch.dtype]) -> str:
    return " or ".join(sorted(map(str, dtypes)))


def _steps_of_a_cast(source: torch.dtype, result: torch.dtype) -> str:
    routes = [[source]]
    for route in routes:  # it grows, so the shortest come first
        for step in _CASTS.get(route[-1], ()):
            if step == result:
                return f"Cast it by way of {' and then '.join(map(str, route[1:]))}."
            routes += [] if step in route else [[*route, step]]
    return "No sequence of casts does that on this chip, so keep the tensor in another type."


def _doubts(op: Op) -> Iterator[tuple[str, str]]:
    """Rules of PyPTO's docs that kernels which run on the 910B break."""
    docs = "PyPTO's docs want"
    if op.opcode == "ROWSUM_SINGLE" and op.inputs[0].dtype == _F16:
        yield f"{docs} no sum of {_F16}, which loses precision", f"Cast the operand to {_F32}."
    if not (used := _used_tile(op)):
        return
    size = math.prod(used) * op.inputs[0].dtype.itemsize
    if op.opcode.startswith("ROW") and len(used) > 1 and used[-2] > chip.REDUCTION_TILE_ROWS:
        yield f"{docs} a reduction's tile to have at most 255 rows, not {used[-2]}", _SMALLER
    if op.opcode.startswith("ROW") and size > chip.REDUCTION_TILE_BYTES:
        yield f"{docs} a reduction's tile to be at most 64 KB, and {used} is more", _SMALLER
    if op.opcode == "TOPK" and (width := op.attrs["vector_tile"][-1] * 4) % 32:
        yield f"{docs} a topk tile to be a multiple of 32 bytes, not {width}", "Round its width up."
    if op.opcode == "TOPK" and used[-1] * 4 >= chip.TOP_K_TILE_BYTES:
        yield f"{docs} a topk tile to be under 22 KB, not {used[-1] * 4} bytes", _SMALLER


def _used_tile(op: Op) -> list[int]:
    """The vector tile, cut to the operand. Empty for a wrong rank, which the compiler refuses."""
    tile, shape = op.attrs.get("vector_tile") or [], op.inputs[0].shape
    if len(tile) != len(shape):
        return []
    return [min(t, size) if size > 0 else t for t, size in zip(tile, shape, strict=True)]
