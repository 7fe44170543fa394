"""Turn a graph into one Python function, so that a launch interprets nothing.

The source holds only names and numbers made here, never a kernel's own text.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zoo_core.errors import ZooError
from zoo_core.graph.ir import Body, Expr, Graph, Loop, Node, Op, Value, computed_scalars
from zoo_core.graph.parse import producers_needed
from zoo_core.platforms.emu import memory, scalars, taint
from zoo_core.platforms.emu.opcodes import SHAPED, implementation

_RUNTIME = (
    *(memory.view, memory.write, memory.assemble, memory.reshape, memory.blank, memory.fit),
    *(taint.untainted, memory.Widened, memory.scalar, scalars.quotient, scalars.remainder),
)


class Generator:
    def __init__(self, graph: Graph, checked: bool) -> None:
        self.graph = graph
        self.checked = checked
        self.guards: dict[int, Op] = {}  # line number -> the op whose operands it checks
        self.lines: list[str] = []
        self.locations: list[str] = []  # the kernel's file and line, for each of `lines`
        self.namespace: dict[str, Any] = {f.__name__: f for f in (*_RUNTIME, defaultdict)}
        self.namespace["INT32"] = torch.int32
        self.symbols = {f"ARG_{name}": f"a{index}" for index, name in enumerate(graph.arguments)}
        self.location = graph.source
        self._depth = 0
        bodies = list(graph.bodies())
        self.slots_read = {s for body in bodies for port in body.reads for s in port.slots}
        written = graph.written_arguments()
        self.read_only = {s for s, index in graph.argument_slots.items() if index not in written}
        with self.block(f"def kernel({', '.join(self.symbols.values())}):"):
            for slot in sorted(self.slots_read - graph.argument_slots.keys()):
                self.emit(f"s{slot} = None")
            self.emit("widened = defaultdict(Widened)")
            for name in self.symbols.values():  # numpy reads a scalar ten times as fast
                self.emit(f"n{name} = {name}.numpy() if {name}.dtype is INT32 else None")
            self._nodes(graph.nodes)

    def emit(self, line: str) -> None:
        self.lines.append(" " * self._depth + line)
        self.locations.append(self.location)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self._depth += 1
        self.emit("pass")
        yield
        self._depth -= 1

    def constant(self, value: object) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = value
        return name

    def slot(self, slot: int) -> str:
        index = self.graph.argument_slots.get(slot)
        return f"s{slot}" if index is None else f"a{index}"

    def expr(self, expr: Expr) -> str:
        if isinstance(expr, int):
            return str(expr)
        if isinstance(expr, str):
            if expr not in self.symbols:
                raise ZooError(f"kernel {self.graph.name}, {self.location}: {expr} is not defined")
            return self.symbols[expr]
        if any(computed_scalars(expr)):
            raise ZooError(
                f"kernel {self.graph.name}, {self.location}: a loop bound or a condition can "
                "read a scalar only from an argument, not from a local tensor"
            )
        return scalars.source_of(expr, self.expr, "n")

    def _nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                self._loop(node)
            else:
                _BodyGenerator(self, node).generate()

    def _loop(self, loop: Loop) -> None:
        self.location = self.graph.source
        bounds = ", ".join(self.expr(bound) for bound in (loop.begin, loop.end, loop.step))
        variable = f"i{len(self.lines)}"
        outer = dict(self.symbols)
        self.symbols[loop.variable] = variable
        with self.block(f"for {variable} in range({bounds}):"):
            for number, branch in enumerate(loop.branches):
                self.location = self.graph.source
                tests = [("" if want else "not ") + self.expr(c) for c, want in branch.conditions]
                with self.block(f"{'elif' if number else 'if'} {' and '.join(tests) or True}:"):
                    self._nodes(branch.nodes)
        self.symbols = outer


def _updated_in_place(body: Body) -> set[int]:
    """Slots of which the body writes a part, keeping the rest."""
    partial = {op.outputs[0] for op in body.ops if op.attrs.get("dassemble")}
    return {slot for port in body.writes if port.value in partial for slot in port.slots}


class _BodyGenerator:
    def __init__(self, out: Generator, body: Body) -> None:
        self.out = out
        self.body = body
        self.arguments = out.graph.argument_slots.keys()
        self.computed: dict[Expr, str] = {}
        self.pieces: dict[Value, list[Op]] = defaultdict(list)
        # PyPTO exports every Python variable that outlives the body, whether read again or not.
        self.live_slots = {
            port.value: [s for s in port.slots if s in out.slots_read or s in self.arguments]
            for port in body.writes
        }
        self.ops = self._live_ops()
        for op in self.ops:
            if op.opcode == "ASSEMBLE":
                self.pieces[op.outputs[0]].append(op)
        scatters = ("INDEX_OUTCAST", "INDEX_PUT")
        self.scattered = {op.outputs[0] for op in self.ops if op.opcode in scatters}
        partial = _updated_in_place(body)
        self.in_place = {
            value: min(slots, key=lambda slot: slot not in self.arguments)
            for value, slots in self.live_slots.items()
            if any(slot in self.arguments or slot in partial for slot in slots)
        }
        # Values that are a slot's whole tensor, not a copy.
        self.aliases = {port.value: port.slots[0] for port in body.reads}
        self.constants = {value for value, slot in self.aliases.items() if slot in out.read_only}

    def _live_ops(self) -> list[Op]:
        needed = {value for value, slots in self.live_slots.items() if slots}
        live = []
        for op in reversed(self.body.ops):
            if op.opcode == "INDEX_OUTCAST" or needed.intersection(op.outputs):
                live.append(op)
                needed.update(producers_needed(op, self.body.writes))
        return live[::-1]

    def generate(self) -> None:
        out = self.out
        for port in self.body.reads:
            self._require_slot(port.slots[0], port.value)
        for op in self.ops:
            out.location = op.location
            self._op(op)
        for value, slots in self.live_slots.items():
            self._publish(value, slots)

    def _require_slot(self, slot: int, value: Value) -> None:
        name = self.out.slot(slot)
        if slot not in self.arguments:
            shape = [v if n < 0 else n for n, v in zip(value.shape, value.valid, strict=True)]
            blank = f"blank({self._tuple(shape)}, {self.out.constant(value.dtype)})"
            self.out.emit(f"if {name} is None: {name} = {blank}")
        self.out.emit(f"t{value.id} = {name}")

    def _publish(self, value: Value, slots: list[int]) -> None:
        source = f"t{value.id}"
        if slots and value not in self.in_place:
            # A copy, since the tensor that it may be a view of can be written later.
            copy = "" if self._is_inplace_reshape(value) else ".clone()"
            self.out.emit(f"{source} = fit({source}, {self._tuple(value.valid)}){copy}")
        for slot in slots:
            if slot not in self.arguments:
                self.out.emit(f"s{slot} = {source}")
            elif slot != self.in_place[value]:
                self.out.emit(f"{self.out.slot(slot)}.copy_({source})")

    def _is_inplace_reshape(self, value: Value) -> bool:
        sources = {value, *(op.inputs[0] for op in self.pieces[value])}
        return any(op.attrs.get("isInplace") and op.outputs[0] in sources for op in self.ops)

    def _op(self, op: Op) -> None:
        inputs = [f"t{value.id}" for value in op.inputs]
        result = op.outputs[0]
        self._guard(op)
        if op.opcode == "ASSEMBLE":
            self._assemble(op)
            return
        if op.opcode == "VIEW" and result.dtype == op.inputs[0].dtype:
            source = self._view(op)
        elif op.opcode == "RESHAPE":
            shapes = f"{op.inputs[0].shape}, {result.shape}, {self._tuple(result.valid)}"
            source = f"reshape({inputs[0]}, {shapes})"
        else:
            if op.opcode == "INDEX_OUTCAST" and op.inputs[2] not in self.aliases:
                inputs[2] += ".clone()"  # only a slot's own tensor is updated in place
            if op.opcode == "A_MUL_B" and self._is_narrow_constant(op.inputs[1]):
                inputs[1] = f"widened[{len(self.out.lines)}]({inputs[1]})"
            if op.opcode in SHAPED:
                inputs.append(self._tuple(result.valid))
            if "DYN_SCALAR" in op.attrs:
                inputs.append(self._expr(op.attrs["DYN_SCALAR"]))
            function = self.out.constant(implementation(op, self.out.graph.name))
            source = f"{function}({', '.join(inputs)})"
        if op.opcode == "INDEX_OUTCAST" and op.inputs[2] in self.aliases:
            self.aliases[result] = self.aliases[op.inputs[2]]
        names = [
            f"t{value.id}" for value in op.outputs[: 2 if op.opcode in ("TOPK", "SORTUB") else 1]
        ]
        self.out.emit(f"{', '.join(names)} = {source}")

    def _guard(self, op: Op) -> None:
        stored = op.opcode == "ASSEMBLE" and self.in_place.get(op.outputs[0]) in self.arguments
        # A scatter's result is the whole cache, whose other pages may well be unwritten.
        stored = stored and op.inputs[0] not in self.scattered
        values = op.inputs[:1] if stored else taint.must_be_clean(op)
        if self.out.checked and values:
            self.out.emit(f"untainted({', '.join(f't{value.id}' for value in values)})")
            self.out.guards[len(self.out.lines)] = op

    def _is_narrow_constant(self, value: Value) -> bool:
        return value in self.constants and value.dtype in (torch.bfloat16, torch.float16)

    def _view(self, op: Op) -> str:
        (source,), (result,) = op.inputs, op.outputs
        if source in self.constants:
            self.constants.add(result)
        if op.attrs.get("IS_GLOBAL_INPUT") and source in self.aliases:
            self.aliases[result] = self.aliases[source]
            return f"t{source.id}"
        region = f"{self._tuple(op.offsets)}, {self._tuple(result.valid)}, {source.shape}"
        overwritten = self.aliases.get(source) in self.in_place.values()
        return f"view(t{source.id}, {region}){'.clone()' if overwritten else ''}"

    def _assemble(self, op: Op) -> None:
        target = op.outputs[0]
        pieces = self.pieces[target]
        if target in self.in_place:
            if op is pieces[0]:
                self._require_slot(self.in_place[target], target)
            accumulate = bool(op.attrs.get("atomic_add"))
            offsets = self._tuple(op.offsets)
            self.out.emit(f"write(t{target.id}, {offsets}, t{op.inputs[0].id}, {accumulate})")
        elif op is pieces[-1]:
            parts = ", ".join(f"({self._tuple(p.offsets)}, t{p.inputs[0].id})" for p in pieces)
            self.out.emit(f"t{target.id} = assemble({target.shape}, {parts})")

    def _tuple(self, exprs: Iterable[Expr]) -> str:
        return f"({''.join(f'{self._expr(expr)}, ' for expr in exprs)})"

    def _expr(self, expr: Expr) -> str:
        """Each distinct expression is computed once a body."""
        if isinstance(expr, int | str):
            return self.out.expr(expr)
        if expr not in self.computed:
            if expr.function.startswith("RUNTIME_GetTensorDataInt32"):
                ((written, index),) = computed_scalars(expr)
                value = (self.body.writes if written else self.body.reads)[index].value
                source = f"scalar(t{value.id}, *{(0,) * len(value.shape)})"
            else:
                source = scalars.source_of(expr, self._expr, "n")
            self.computed[expr] = f"e{len(self.out.lines)}"
            self.out.emit(f"{self.computed[expr]} = {source}")
        return self.computed[expr]
