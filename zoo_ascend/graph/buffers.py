"""Find tiles that cannot fit a core's buffers, from the traced graph alone.

Each figure is the least that PyPTO's compiler could need for one op, so a kernel refused here never
compiles. The compiler also adds scratch tiles, so it can still refuse a kernel that passes.
"""

import math
from collections.abc import Iterator, Sequence

import torch

from zoo_ascend.graph.findings import refusal
from zoo_ascend.graph.ir import Body, Graph, Op, Value
from zoo_core.errors import Finding
from zoo_core.ops import chip

BUFFER_BYTES = {
    "L0A": chip.L0A_BYTES,
    "L0B": chip.L0B_BYTES,
    "L0C": chip.L0C_BYTES,
    "L1": chip.L1_BYTES,
    "the vector buffer": chip.VECTOR_BUFFER_BYTES,
}


# The result of these may overwrite an operand of its own size.
_IN_PLACE = {
    *("ABS", "CAST", "EXP", "LN", "NEG", "RELU", "RSQRT", "SQRT"),
    *("ADD", "ADDS", "DIV", "MUL", "MULS", "SUB", "SUBS", "MAXIMUM", "MAXS", "MINIMUM", "MINS"),
    *("WHERE_SS", "WHERE_ST", "WHERE_TS", "WHERE_TT"),
}
_OUT_OF_PLACE = {
    *("CMP", "CMPS", "DIVS", "EXPAND", "FILLPAD", "RECIPROCAL", "VEC_DUP"),
    *("ROWMAX_SINGLE", "ROWMIN_SINGLE", "ROWSUM_SINGLE"),
}

Need = tuple[str, int, str]  # a buffer, the bytes needed in it, and what needs them


def enforce_buffers(graph: Graph) -> None:
    """Raise with every tile that overflows its buffer, each with its file and line."""
    found: dict[tuple[str, str], Finding] = {}
    for body in graph.bodies():
        for op, (buffer, size, what) in _needs(body):
            if size > BUFFER_BYTES[buffer]:
                holds = f"{buffer} holds {BUFFER_BYTES[buffer] // 1024} KB"
                problem = f"{what} takes {size / 1024:g} KB, and {holds}"
                kind = "cube" if op.opcode == "A_MUL_B" else "vec"
                remedy = f"Give pypto.set_{kind}_tile_shapes a smaller tile."
                finding = Finding("buffer", op.location, problem, remedy)
                found.setdefault((op.location, buffer), finding)
    if found:
        raise refusal(f"kernel {graph.name} would not compile for the card:", found.values())


def single_buffered_tiles(graph: Graph) -> list[str]:
    """A warning for each tile so large that the next cannot be loaded while it is in use."""
    found: dict[tuple[str, str], str] = {}
    for body in graph.bodies():
        for op, (buffer, size, what) in _needs(body, reloaded=True):
            if 2 * size > BUFFER_BYTES[buffer]:
                holds = f"{buffer} holds {BUFFER_BYTES[buffer] // 1024} KB"
                found.setdefault(
                    (op.location, buffer),
                    f"{op.location}: {what} takes {size / 1024:g} KB, and {holds}, "
                    "so it cannot be double-buffered",
                )
    return list(found.values())


def _needs(body: Body, *, reloaded: bool = False) -> Iterator[tuple[Op, Need]]:
    """With `reloaded`, only the tiles that one task loads again and again: a matmul's operands."""
    ops = _live_ops(body)
    for op in ops:
        if "cube_tile" in op.attrs:  # PyPTO itself tiles the other ops that a matmul adds
            if op.opcode == "A_MUL_B":
                yield from ((op, need) for need in _cube_needs(op, reloaded))
        elif op.opcode in _IN_PLACE | _OUT_OF_PLACE and not reloaded:
            written = op if "vector_tile" in op.attrs else _served_by(op, ops)
            yield from ((written, need) for need in _vector_needs(op, written))


def _served_by(cast: Op, ops: Sequence[Op]) -> Op:
    """PyPTO puts casts around BF16 arithmetic. They have that op's tile, and no line."""
    if cast.outputs[0].dtype == torch.float32:
        return next((op for op in ops if cast.outputs[0] in op.inputs), cast)
    return next((op for op in ops if set(cast.inputs) & set(op.outputs)), cast)


def _live_ops(body: Body) -> list[Op]:
    """The compiler drops an op whose result is never used, whatever its tile."""
    wanted, live = {port.value for port in body.writes}, []
    for op in reversed(body.ops):
        if wanted.intersection(op.outputs):
            wanted.update(op.inputs)
            live.append(op)
    return live[::-1]


def _cube_needs(op: Op, reloaded: bool) -> Iterator[Need]:
    left, product = op.inputs[0], op.outputs[0]
    depth = left.shape[-2 if op.attrs["trans_a"] else -1]
    # A task makes one L0 tile of the product, so the L1 sizes of m and n are never used.
    (m0, _), (k0, left_k1, right_k1), (n0, _) = op.attrs["cube_tile"]
    sizes = (*product.shape[-2:], depth, depth, depth)
    m, n, k, left_k, right_k = _clipped((m0, n0, k0, left_k1, right_k1), sizes)
    item = left.dtype.itemsize
    unit = max(chip.CUBE_EDGE, chip.BLOCK_BYTES // item)
    m, n = _round_up(m, chip.CUBE_EDGE), _round_up(n, unit)
    k, left_k, right_k = (_round_up(size, unit) for size in (k, left_k, right_k))
    if not reloaded or depth > k:
        yield "L0A", m * k * item, f"a matmul's left tile of {m} x {k}"
        yield "L0B", k * n * item, f"a matmul's right tile of {k} x {n}"
    if not reloaded:
        yield "L0C", m * n * 4, f"a matmul's product tile of {m} x {n}"
        # Two tiles that fit only one at a time do compile: the task keeps loading them again.
        yield "L1", m * left_k * item, f"a matmul's left tile of {m} x {left_k}"
        yield "L1", right_k * n * item, f"a matmul's right tile of {right_k} x {n}"
    elif depth > max(left_k, right_k):
        pair = f"a matmul's pair of tiles, {m} x {left_k} and {right_k} x {n},"
        yield "L1", (m * left_k + right_k * n) * item, pair


def _vector_needs(op: Op, written: Op) -> Iterator[Need]:
    tile: list[int] = written.attrs.get("vector_tile") or []
    if any(len(value.shape) != len(tile) for value in (*op.inputs, *op.outputs)):
        return

    def size(value: Value) -> int:
        *rows, width = _clipped(tile, value.shape)
        row = width * value.dtype.itemsize
        return math.prod(rows) * (_round_up(row, chip.BLOCK_BYTES) if width > 1 else row)

    operands, result = set(op.inputs), op.outputs[0]
    total = sum(map(size, operands))
    items = [value.dtype.itemsize for value in operands]
    if op.opcode not in _IN_PLACE or result.dtype.itemsize not in items:
        total += size(result)
    yield "the vector buffer", total, f"{written.opcode} with a vector tile of {tile}"


def _clipped(tile: Sequence[int], shape: Sequence[int]) -> list[int]:
    return [min(t, size) if size > 0 else 1 for t, size in zip(tile, shape, strict=True)]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple
