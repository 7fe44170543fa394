"""The least that a launch must do, counted by walking its graph's loops without computing."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from zoo_ascend.emu import memory, scalars
from zoo_ascend.graph.ir import Body, Expr, Graph, Loop, Node, Op, Value
from zoo_core.errors import ZooError

_GATHERS = ("GATHER", "GATHER_IN_UB", "GATHER_IN_L1")
L2_REUSE_BYTES = 135e6  # the L2 cache has lost a tile once this much other data has passed

_Place = tuple[int, object]  # an argument, and offsets into it; or an object that equals no other


@dataclass(frozen=True)
class Work:
    bytes: int  # of the arguments, each read once and written once
    multiply_adds: int
    first_touches: dict[str, int]
    """Each argument's `bytes`, and what it must load again after L2 has lost it. Locals are ""."""


class _Computed(Exception):
    """A scalar that the kernel computes, which a walk cannot know."""


def least_work(graph: Graph, tensors: Sequence[torch.Tensor]) -> Work:
    walk = _Walk(graph, tensors)
    try:
        walk.visit(graph.nodes)
    except _Computed:
        raise ZooError(
            f"kernel {graph.name} takes a loop's bound or a condition from a scalar that it "
            "computes, so it cannot be profiled: pass the scalar in an INT32 argument"
        ) from None
    once: Counter[str] = Counter()
    for (argument, _), size in walk.touched.items():
        once[graph.arguments[argument]] += size
    return Work(once.total(), walk.multiply_adds, dict(once + walk.reloaded))


@lru_cache(maxsize=4096)
def _function_of_symbols(source: str) -> Any:
    runtime = {f.__name__: f for f in (memory.scalar, scalars.quotient, scalars.remainder)}
    return eval(f"lambda symbols: {source}", runtime)


class _Walk:
    def __init__(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> None:
        self.graph, self._tensors = graph, tensors
        self.multiply_adds = 0
        self.touched: Counter[tuple[int, bool]] = Counter()  # by argument, and whether written
        self.reloaded: Counter[str] = Counter()
        self._passed = 0  # bytes that have entered L2: the clock by which tiles age
        self._regions: dict[tuple[_Place, bool], tuple[int, int]] = {}  # bytes, and last use
        self._unread: dict[int, list[tuple[int, int]]] = defaultdict(list)  # the same, of locals
        self._slots = dict(graph.argument_slots)
        self._symbols: dict[str, Any] = {
            f"ARG_{name}": tensor for name, tensor in zip(graph.arguments, tensors, strict=True)
        }
        self._compiled: dict[int, Callable[[dict[str, Any]], int]] = {}

    def visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                self._loop(node)
            else:
                self._body(node)

    def _loop(self, loop: Loop) -> None:
        for index in range(*self._values((loop.begin, loop.end, loop.step))):
            self._symbols[loop.variable] = index
            for branch in loop.branches:
                if all(bool(self._value(c)) == wanted for c, wanted in branch.conditions):
                    self.visit(branch.nodes)
                    break

    def _body(self, body: Body) -> None:
        ports = (*body.reads, *body.writes)
        arguments = {p.value: self._slots[s] for p in ports for s in p.slots if s in self._slots}
        written = {port.value: port.slots for port in body.writes}
        for port in body.reads:
            self._read_local(port.slots)
        # Views of arguments, counted only once something computes with them.
        views: dict[Value, _Place] = {
            value: (argument, (0,) * len(value.shape)) for value, argument in arguments.items()
        }
        in_place, scattered = set(), set()
        for op in body.ops:
            source = op.inputs[0] if op.inputs else None
            if source in views and op.opcode == "VIEW":
                views[op.outputs[0]] = self._moved(views[source], op.offsets)
            elif source in views and op.opcode == "RESHAPE" and op.attrs.get("isInplace"):
                views[op.outputs[0]] = views[source][0], (0,) * len(op.outputs[0].shape)
                in_place.add(op.outputs[0])
            elif not (source in in_place and op.opcode == "ASSEMBLE"):
                for position, value in enumerate(op.inputs):
                    if value in views:
                        self._read(op, position, views[value])
            if op.opcode == "INDEX_OUTCAST":
                scattered.add(op.outputs[0])
            elif op.opcode == "A_MUL_B":
                axis = -2 if op.attrs["trans_a"] else -1
                self.multiply_adds += self._size(op.outputs[0]) * self._extent(op.inputs[0], axis)
            elif source and op.outputs and op.outputs[0] in written and source not in scattered:
                if alias := in_place.intersection((source, op.outputs[0])):
                    # From here on, these slots are the argument under another shape.
                    self._slots |= dict.fromkeys(written[op.outputs[0]], views[alias.pop()][0])
                elif op.outputs[0] in arguments:
                    whole = arguments[op.outputs[0]], (0,) * len(op.offsets)
                    size = self._size(source)
                    argument, offsets = self._moved(whole, op.offsets)
                    self._touch((argument, (offsets, size)), size, written=True)
                else:
                    self._write_local(written[op.outputs[0]], source)

    def _moved(self, place: _Place, by: Sequence[Expr]) -> _Place:
        argument, base = place
        with suppress(_Computed):
            if isinstance(base, tuple):
                return argument, tuple(map(sum, zip(base, self._values(by), strict=True)))
        return argument, object()

    def _read(self, op: Op, position: int, place: _Place) -> None:
        if op.opcode in _GATHERS and position == 0:
            self._touch((place[0], object()), self._size(op.outputs[0]), written=False)
        elif op.opcode == "INDEX_OUTCAST" and position == 2:
            self._touch((place[0], object()), self._size(op.inputs[0]), written=True)
        else:
            self._touch(place, self._size(op.inputs[position]), written=False)

    def _touch(self, place: _Place, elements: int, *, written: bool) -> None:
        argument, tensor = place[0], self._tensors[place[0]]
        size = elements * tensor.element_size()
        known, last_use = self._regions.get((place, written), (0, self._passed))
        if self._passed - last_use > L2_REUSE_BYTES:
            self.reloaded[self.graph.arguments[argument]] += min(known, size)
            self._passed += min(known, size)
        new = min(max(size - known, 0), tensor.nbytes - self.touched[argument, written])
        self.touched[argument, written] += new
        self._passed += new
        self._regions[place, written] = max(known, size), self._passed

    def _write_local(self, slots: Sequence[int], value: Value) -> None:
        for slot in slots[:1]:
            self._unread[slot].append((self._size(value) * value.dtype.itemsize, self._passed))

    def _read_local(self, slots: Sequence[int]) -> None:
        for slot in slots:
            for size, last_use in self._unread.pop(slot, ()):
                if self._passed - last_use > L2_REUSE_BYTES:
                    self.reloaded[""] += size

    def _size(self, value: Value) -> int:
        return math.prod(self._extent(value, axis) for axis in range(len(value.valid)))

    def _extent(self, value: Value, axis: int) -> int:
        try:
            return max(self._value(value.valid[axis]), 0)
        except _Computed:
            return value.shape[axis]

    def _values(self, exprs: Iterable[Expr]) -> tuple[int, ...]:
        return tuple(map(self._value, exprs))

    def _value(self, expr: Expr) -> int:
        if isinstance(expr, int):
            return expr
        if id(expr) not in self._compiled:
            self._compiled[id(expr)] = _function_of_symbols(self._source(expr))
        return self._compiled[id(expr)](self._symbols)

    def _source(self, expr: Expr) -> str:
        if isinstance(expr, int | str):
            return str(expr) if isinstance(expr, int) else f"symbols[{expr!r}]"
        if expr.function.startswith("RUNTIME_GetTensorData"):
            raise _Computed
        return scalars.source_of(expr, self._source)
