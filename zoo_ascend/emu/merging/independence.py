"""What must hold before a loop's iterations can run together."""

from dataclasses import replace

from zoo_ascend.graph.ir import (
    Apply,
    Expr,
    Graph,
    Loop,
    bodies_in,
    computed_scalars,
    scalar_sources,
    walk,
)


class Unmergeable(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise Unmergeable


def slope(expr: Expr, variable: str) -> int | None:
    """How much the expression grows for each 1 of the variable, or None if that is not constant."""
    if not isinstance(expr, Apply):
        return int(expr == variable)
    slopes = [slope(operand, variable) for operand in expr.operands]
    if all(each == 0 for each in slopes):
        return 0
    match expr.function, slopes, expr.operands:
        case "+", [int(first), int(second)], _:
            return first + second
        case "-", [int(first), int(second)], _:
            return first - second
        case ("*", [int(rate), 0], (_, int(factor))) | ("*", [0, int(rate)], (int(factor), _)):
            return rate * factor
    return None


def strides(offsets: tuple[Expr, ...], loop: Loop) -> list[int]:
    """How far each offset moves from one iteration to the next."""
    slopes = [slope(offset, loop.variable) for offset in offsets]
    steps = [each * int(loop.step) for each in slopes if each is not None and each >= 0]  # type: ignore[arg-type]
    require(len(steps) == len(offsets))
    return steps


def first_iteration(loop: Loop) -> Loop:
    return replace(loop, end=Apply("min", (loop.end, Apply("+", (loop.begin, 1)))))


def private_slots(loop: Loop, graph: Graph) -> set[int]:
    """The local tensors that the loop writes, which nothing else may use.

    Raises unless every iteration takes the same path, and none reads an argument that any writes.
    """
    require(isinstance(loop.step, int) and loop.step > 0)
    for inner in (node for node in walk([loop]) if isinstance(node, Loop)):
        conditions = [condition for branch in inner.branches for condition, _ in branch.conditions]
        deciding = (inner.begin, inner.end, inner.step, *conditions)
        require(all(slope(expr, loop.variable) == 0 for expr in deciding))
    own = set(bodies_in([loop]))
    for op in (op for body in own for op in body.ops):
        exprs = (*op.offsets, *(size for value in op.outputs for size in value.valid))
        require(not any(any(computed_scalars(expr)) for expr in exprs))
        require(not op.attrs.get("atomic_add") and "DYN_SCALAR" not in op.attrs)
        require(op.opcode != "OP_DUMP")
    read = {slot for body in own for port in body.reads for slot in port.slots}
    written = {slot for body in own for port in body.writes for slot in port.slots}
    owners = graph.memory_owners()
    require(written.isdisjoint(owners))
    read |= {owners[slot] for slot in read & owners.keys()}
    outputs = written & graph.argument_slots.keys()
    names = {f"ARG_{graph.arguments[graph.argument_slots[slot]]}" for slot in outputs}
    require(outputs.isdisjoint(read) and names.isdisjoint(scalar_sources([loop])))
    others = (body for body in graph.bodies() if body not in own)
    elsewhere = {slot for body in others for port in body.reads for slot in port.slots}
    require(elsewhere.isdisjoint(written - outputs))
    return written - outputs
