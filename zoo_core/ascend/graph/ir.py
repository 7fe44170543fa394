"""A kernel's tensor graph: nested loops around bodies of ops, which pass values in slots."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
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


@dataclass(frozen=True, eq=False)
class Op:
    opcode: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Mapping[str, Any]
    offsets: tuple[Expr, ...]  # of VIEW and ASSEMBLE
    location: str


@dataclass(frozen=True)
class Port:
    value: Value
    slots: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Body:
    reads: tuple[Port, ...]
    writes: tuple[Port, ...]
    ops: tuple[Op, ...]  # in dependency order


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

    def bodies(self) -> Iterator[Body]:
        return bodies_in(self.nodes)

    def written_arguments(self) -> list[int]:
        slots = {slot for body in self.bodies() for port in body.writes for slot in port.slots}
        return sorted(index for slot, index in self.argument_slots.items() if slot in slots)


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


def scalar_sources(nodes: Iterable[Node]) -> set[Expr]:
    """The INT32 arguments that offsets, bounds and conditions read. No port records them."""
    pending: list[Expr] = []
    for node in walk(nodes):
        if isinstance(node, Loop):
            pending += [node.begin, node.end, node.step]
            pending += [condition for branch in node.branches for condition, _ in branch.conditions]
            continue
        for op in node.ops:
            pending += [*op.offsets, op.attrs.get("DYN_SCALAR", 0)]
            pending += [size for value in (*op.inputs, *op.outputs) for size in value.valid]
    found = set()
    while pending:
        if isinstance(expr := pending.pop(), Apply):
            pending += expr.operands
            if expr.function.startswith("RUNTIME_GetInputData"):
                found.add(expr.operands[0])
    return found
