"""A kernel's tensor graph: nested loops around bodies of ops, which pass values in slots."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

import torch


@dataclass(frozen=True)
class Apply:
    """An operator such as `+` or `min`, or one of PyPTO's `RUNTIME_` functions."""

    function: str
    operands: tuple["Expr", ...]


Expr: TypeAlias = int | str | Apply  # a str is a loop variable, or an argument as `ARG_name`


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in a body. Of its `shape` (-1 if dynamic) only the `valid` corner holds data."""

    id: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    valid: tuple[Expr, ...]
    name: str = ""  # the variable that held it, where PyPTO noted that


@dataclass(frozen=True, eq=False)
class Op:
    opcode: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    offsets: tuple[Expr, ...]  # of VIEW and ASSEMBLE
    location: str

    @property
    def is_move(self) -> bool:
        """Whether it replaces its target, as `out[:] = x` does, rather than filling in a part."""
        return self.opcode == "ASSEMBLE" and not self.attrs.get("dassemble")


@dataclass(frozen=True)
class Port:
    value: Value
    slots: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Body:
    reads: tuple[Port, ...]
    writes: tuple[Port, ...]
    ops: tuple[Op, ...]  # in dependency order

    def location_of(self, op: Op) -> str:
        """PyPTO adds the op of a move itself, so its line is that of the result that it moves."""
        makers = (other for other in self.ops if op.is_move and op.inputs[0] in other.outputs)
        return next(makers, op).location

    def aliases(self) -> dict[Value, int]:
        """The values that are no copy, but the memory of a slot that the body reads."""
        slots = {port.value: port.slots[0] for port in self.reads}
        for op in self.ops:
            if op.attrs.get("IS_GLOBAL_INPUT") or op.attrs.get("isInplace"):
                source = op.inputs[0]
            elif op.opcode == "INDEX_OUTCAST":
                source = op.inputs[2]
            else:
                continue
            if source in slots:
                slots[op.outputs[0]] = slots[source]
        return slots


@dataclass(frozen=True)
class Branch:
    conditions: tuple[tuple[Expr, bool], ...]
    nodes: tuple["Node", ...]


@dataclass(frozen=True, eq=False)
class Loop:
    variable: str
    begin: Expr
    end: Expr
    step: Expr
    branches: tuple[Branch, ...]  # an iteration takes the first whose conditions all hold
    location: str


Node: TypeAlias = Loop | Body


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    source: str
    arguments: tuple[str, ...]
    argument_slots: Mapping[int, int]  # slot -> position among the arguments
    nodes: tuple[Node, ...]
    settings: str = ""
    """A digest of what steers the compiler but is in no node: options, tiles and barriers."""

    def bodies(self) -> Iterator[Body]:
        return bodies_in(self.nodes)

    def written_arguments(self) -> list[int]:
        return sorted(self.argument_stores)

    @cached_property
    def argument_stores(self) -> dict[int, str]:
        """Each argument that it writes, with the first line that does."""
        owners = self.memory_owners()
        lines: dict[int, str] = {}
        for body in self.bodies():
            aliases, ports = body.aliases(), {port.value: port.slots for port in body.writes}
            for op in body.ops:
                slots = [slot for value in op.outputs for slot in ports.get(value, ())]
                if op.opcode == "INDEX_OUTCAST" and op.outputs[0] in aliases:
                    slots.append(owners.get(slot := aliases[op.outputs[0]], slot))
                elif op.attrs.get("dassemble"):
                    slots += [owners.get(slot, slot) for slot in slots]
                for slot in slots:
                    lines.setdefault(slot, body.location_of(op))
        return {index: lines[slot] for slot, index in self.argument_slots.items() if slot in lines}

    def steering_arguments(self) -> list[int]:
        """The tables whose values the control CPU reads, for bounds, branches and offsets."""
        sources = scalar_sources(self.nodes)
        return [index for index, name in enumerate(self.arguments) if f"ARG_{name}" in sources]

    def memory_owners(self) -> dict[int, int]:
        """For each local that an in-place reshape made, the slot whose memory it shares."""
        owners: dict[int, int] = {}
        for body in self.bodies():
            if not any(op.attrs.get("isInplace") for op in body.ops):
                continue
            aliases, ports = body.aliases(), {port.value: port.slots for port in body.writes}
            for op in (op for op in body.ops if op.is_move and op.inputs[0] in aliases):
                source = aliases[op.inputs[0]]
                shared = set(ports.get(op.outputs[0], ())) - self.argument_slots.keys() - {source}
                owners.update(dict.fromkeys(shared, owners.get(source, source)))
        return owners


def walk(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        if isinstance(node, Loop):
            yield from walk(inner for branch in node.branches for inner in branch.nodes)


def bodies_in(nodes: Iterable[Node]) -> Iterator[Body]:
    return (node for node in walk(nodes) if isinstance(node, Body))


def with_nodes(loop: Loop, change: Callable[[tuple[Node, ...]], tuple[Node, ...]]) -> Loop:
    return replace(loop, branches=tuple(replace(b, nodes=change(b.nodes)) for b in loop.branches))


def with_bodies(nodes: Iterable[Node], change: Callable[[Body], Body]) -> tuple[Node, ...]:
    return tuple(
        change(node)
        if isinstance(node, Body)
        else with_nodes(node, lambda inner: with_bodies(inner, change))
        for node in nodes
    )


def computed_scalars(expr: Expr) -> Iterator[tuple[bool, int]]:
    """The ports that `expr` reads a scalar from: whether the body writes it, and its index."""
    if not isinstance(expr, Apply):
        return
    if expr.function.startswith("RUNTIME_GetTensorDataInt32"):
        _, kind, index = expr.operands[:3]
        assert isinstance(index, int)
        yield kind == 1, index
    else:
        for operand in expr.operands:
            yield from computed_scalars(operand)


def symbols_in(expr: Expr) -> Iterator[str]:
    if isinstance(expr, str):
        yield expr
    elif isinstance(expr, Apply):
        for operand in expr.operands:
            yield from symbols_in(operand)


def scalar_sources(nodes: Iterable[Node]) -> set[Expr]:
    """The INT32 arguments that offsets, bounds and conditions read. No port records them."""
    return {table for node in walk(nodes) for table, _ in table_reads(node)}


def table_reads(node: Node) -> Iterator[tuple[Expr, str]]:
    """Each argument whose values the node itself reads, as `ARG_name`, with the line."""
    if isinstance(node, Loop):
        conditions = [test for branch in node.branches for test, _ in branch.conditions]
        for table in _tables_in([node.begin, node.end, node.step, *conditions]):
            yield table, node.location
        return
    for op in node.ops:
        exprs = [*op.offsets, op.attrs.get("DYN_SCALAR", 0)]
        if op.opcode == "OP_DUMP":
            exprs += [op.attrs["condition"], *op.attrs["scalars"]]
        exprs += [size for value in (*op.inputs, *op.outputs) for size in value.valid]
        for table in _tables_in(exprs):
            yield table, op.location


def _tables_in(pending: list[Expr]) -> Iterator[Expr]:
    while pending:
        if isinstance(expr := pending.pop(), Apply):
            pending += expr.operands
            if expr.function.startswith("RUNTIME_GetInputData"):
                yield expr.operands[0]
