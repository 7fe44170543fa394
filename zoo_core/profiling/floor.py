"""The least that a launch must do, counted by walking its graph's loops without computing."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from zoo_core.ascend.emu import memory, scalars
from zoo_core.ascend.graph.ir import Body, Expr, Graph, Loop, Node, Op, Value
from zoo_core.errors import ZooError

_GATHERS = ("GATHER", "GATHER_IN_UB", "GATHER_IN_L1")


@dataclass(frozen=True)
class Work:
    bytes: int  # of the arguments, each read once and written once
    multiply_adds: int
    streamed: int  # elements through the cube's right operand, with padding and reloads


def least_work(graph: Graph, tensors: Sequence[torch.Tensor]) -> Work:
    walk = _Walk(graph, tensors)
    walk.visit(graph.nodes)
    touched = (
        min(sum(regions.values()), tensors[argument].numel()) * tensors[argument].element_size()
        for (argument, _), regions in walk.regions.items()
    )
    return Work(sum(touched), walk.multiply_adds, walk.streamed)


class _Walk:
    def __init__(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> None:
        self.graph = graph
        self.multiply_adds = self.streamed = 0
        # (argument, whether written) -> each distinct region -> its elements
        self.regions: dict[tuple[int, bool], dict[object, int]] = defaultdict(dict)
        self._symbols: dict[str, Any] = {
            f"ARG_{name}": tensor for name, tensor in zip(graph.arguments, tensors, strict=True)
        }
        self._compiled: dict[int, Callable[[], int]] = {}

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
        slots = self.graph.argument_slots
        ports = (*body.reads, *body.writes)
        arguments = {p.value: slots[s] for p in ports for s in p.slots if s in slots}
        # Views of arguments, counted only once something computes with them.
        views: dict[Value, tuple[int, tuple[int, ...]]] = {
            value: (argument, (0,) * len(value.shape)) for value, argument in arguments.items()
        }
        scattered = set()
        for op in body.ops:
            if op.opcode == "VIEW" and op.inputs[0] in views:
                argument, base = views[op.inputs[0]]
                offsets = map(sum, zip(base, self._values(op.offsets), strict=True))
                views[op.outputs[0]] = argument, tuple(offsets)
                continue
            for position, value in enumerate(op.inputs):
                if value in views:
                    self._read(op, position, *views[value])
            if op.opcode == "INDEX_OUTCAST":
                scattered.add(op.outputs[0])
            elif op.opcode == "A_MUL_B":
                self.streamed += math.prod(op.inputs[1].shape)
                depth = op.inputs[0].valid[-2 if op.attrs["trans_a"] else -1]
                self.multiply_adds += self._size(op.outputs[0]) * self._value(depth)
            elif op.outputs and op.outputs[0] in arguments and op.inputs[0] not in scattered:
                size = self._size(op.inputs[0])
                self.regions[arguments[op.outputs[0]], True][self._values(op.offsets), size] = size

    def _read(self, op: Op, position: int, argument: int, offsets: tuple[int, ...]) -> None:
        if op.opcode in _GATHERS and position == 0:
            self.regions[argument, False][object()] = self._size(op.outputs[0])
        elif op.opcode == "INDEX_OUTCAST" and position == 2:
            self.regions[argument, True][object()] = self._size(op.inputs[0])
        else:
            regions, size = self.regions[argument, False], self._size(op.inputs[position])
            regions[offsets] = max(regions.get(offsets, 0), size)

    def _size(self, value: Value) -> int:
        return math.prod(max(size, 0) for size in self._values(value.valid))

    def _values(self, exprs: Iterable[Expr]) -> tuple[int, ...]:
        return tuple(map(self._value, exprs))

    def _value(self, expr: Expr) -> int:
        if isinstance(expr, int):
            return expr
        if id(expr) not in self._compiled:
            runtime = {f.__name__: f for f in (memory.scalar, scalars.quotient, scalars.remainder)}
            source = f"lambda: {self._source(expr)}"
            self._compiled[id(expr)] = eval(source, {**runtime, "symbols": self._symbols})
        return self._compiled[id(expr)]()

    def _source(self, expr: Expr) -> str:
        if isinstance(expr, int | str):
            return str(expr) if isinstance(expr, int) else f"symbols[{expr!r}]"
        if expr.function.startswith("RUNTIME_GetTensorData"):
            raise ZooError(
                f"kernel {self.graph.name} takes an offset from a scalar that it computes, so it "
                "cannot be profiled: pass the scalar in an INT32 argument"
            )
        return scalars.source_of(expr, self._source)
