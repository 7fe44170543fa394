"""Turn a graph into one Python function, so that a launch interprets nothing.

The source holds only names and numbers made here, never a kernel's own text.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from zoo_ascend.emu import memory, scalars, taint
from zoo_ascend.emu.aliases import reshaped_slots
from zoo_ascend.emu.merging import merged
from zoo_ascend.emu.opcodes import REDUCTIONS, SHAPED, implementation
from zoo_ascend.emu.printing import printer
from zoo_ascend.graph.findings import warn
from zoo_ascend.graph.ir import (
    Apply,
    Body,
    Expr,
    Graph,
    Loop,
    Node,
    Op,
    Value,
    bodies_in,
    computed_scalars,
    scalar_sources,
)
from zoo_core.errors import Finding, ZooError

_STORES = ("ASSEMBLE", "WRITES")
_ALWAYS_NEW = ("A_MUL_B", "ADD", "MAXIMUM", *REDUCTIONS)  # never views of their operands
_RUNTIME = (
    *(memory.view, memory.regions, memory.write, memory.assemble, memory.reshape, memory.blank),
    *(memory.concatenate, memory.fit, memory.scalar, memory.KernelFault, taint.untainted),
    *(memory.seen_as, memory.destination, memory.overfull, scalars.quotient, scalars.remainder),
)


class Generator:
    def __init__(self, graph: Graph, checked: bool, lenient: bool = False) -> None:
        self.graph = graph
        self.checked = checked
        self.lenient = lenient
        self.guards: dict[int, Op] = {}  # line number -> the op whose operands it checks
        self.lines: list[str] = []
        self.locations: list[str] = []  # the kernel's file and line, for each of `lines`
        self.namespace: dict[str, Any] = {f.__name__: f for f in _RUNTIME}
        self.symbols = {f"ARG_{name}": f"a{index}" for index, name in enumerate(graph.arguments)}
        self.loops: tuple[str, ...] = ()  # the variables of those around this line
        self.reshaped = reshaped_slots(graph)
        self.location = graph.source
        self._depth = 0
        self._merging = True
        with self.block(f"def kernel(stored, {', '.join(self.symbols.values())}):"):
            self._forget(graph.nodes)
            for source in scalar_sources(graph.nodes):  # numpy reads one ten times as fast
                self.emit(f"n{self.expr(source)} = {self.expr(source)}.numpy()")
            self._nodes(graph.nodes)

    def _forget(self, nodes: Iterable[Node], stacked_only: bool = False) -> None:
        read = {slot for body in bodies_in(nodes) for port in body.reads for slot in port.slots}
        for slot in sorted(read - self.graph.argument_slots.keys()):
            if slot < 0 or not stacked_only:
                self.emit(f"{self.slot(slot)} = None")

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
        return f"s{slot}".replace("-", "_") if index is None else f"a{index}"

    def expr(self, expr: Expr) -> str:
        if isinstance(expr, int):
            return str(expr)
        if isinstance(expr, str):
            if expr not in self.symbols:
                raise ZooError(
                    f"kernel {self.graph.name}, {self.location}: the symbolic scalar {expr} has no "
                    "value. Only a loop's index, a size or an element of a table has one"
                )
            return self.symbols[expr]
        if any(computed_scalars(expr)):
            raise ZooError(
                f"kernel {self.graph.name}, {self.location}: a loop bound or a condition can "
                "read a scalar only from an argument, not from a local tensor"
            )
        return scalars.source_of(expr, self.expr, "n")

    def _nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not isinstance(node, Loop):
                _BodyGenerator(self, node).generate()
            elif self._merging and (faster := merged(node, self.graph)):
                self._merged_loop(faster, node)
            else:
                self._loop(node)

    def _merged_loop(self, faster: Loop, plain: Loop) -> None:
        self._merging = False
        with self.block("try:"):
            self._forget([faster], stacked_only=True)
            self._loop(faster)
        with self.block("except Exception:"):
            self._loop(plain)
        self._merging = True

    def _loop(self, loop: Loop) -> None:
        self.location = self.graph.source
        bounds = ", ".join(self.expr(bound) for bound in (loop.begin, loop.end, loop.step))
        variable = f"i{len(self.lines)}"
        outer = dict(self.symbols), self.loops
        self.symbols[loop.variable] = variable
        if (loop.begin, loop.end) != (0, 1):  # such as the one that PyPTO puts around every kernel
            self.loops += (loop.variable,)
        with self.block(f"for {variable} in range({bounds}):"):
            for number, branch in enumerate(loop.branches):
                self.location = self.graph.source
                tests = [("" if want else "not ") + self.expr(c) for c, want in branch.conditions]
                with self.block(f"{'elif' if number else 'if'} {' and '.join(tests) or True}:"):
                    self._nodes(branch.nodes)
        self.symbols, self.loops = outer


def _warn_of(kernel: str, location: str, fault: memory.KernelFault) -> None:
    warn(kernel, Finding("fault", location, str(fault), fault.remedy))


def _updated_in_place(body: Body) -> set[int]:
    """Slots of which the body writes a part, keeping the rest."""
    filled = {op.outputs[0] for op in body.ops if op.attrs.get("dassemble")}
    return {slot for port in body.writes if port.value in filled for slot in port.slots}


class _BodyGenerator:
    def __init__(self, out: Generator, body: Body) -> None:
        self.out = out
        self.body = body
        self.arguments = out.graph.argument_slots.keys()
        self.computed: dict[Expr, str] = {}
        self.pieces: dict[Value, list[Op]] = defaultdict(list)
        self.live_slots = {port.value: port.slots for port in body.writes}
        self.ops = body.ops
        for op in self.ops:
            if op.opcode in _STORES:
                self.pieces[op.outputs[0]].append(op)
        self.scattered: set[Value] = set()
        for op in self.ops:
            rescattered = op.opcode == "RESHAPE" and op.inputs[0] in self.scattered
            if op.opcode in ("INDEX_OUTCAST", "INDEX_PUT") or rescattered:
                self.scattered.add(op.outputs[0])
        in_part = _updated_in_place(body)
        self.in_place = {
            value: min(slots, key=lambda slot: slot not in self.arguments)
            for value, slots in self.live_slots.items()
            if any(slot in self.arguments or slot in in_part for slot in slots)
        }
        self.aliases = body.aliases()
        self.uses = Counter(value for op in self.ops for value in op.inputs)

    def generate(self) -> None:
        out = self.out
        for port in self.body.reads:
            self._require_slot(port.slots[0], port.value)
        for op in self.ops:
            out.location = self.body.location_of(op) if op.is_move else op.location
            self._op(op)
        for value, slots in self.live_slots.items():
            self._publish(value, slots)

    def _whole_shape(self, value: Value) -> str:
        return self._tuple(v if n < 0 else n for n, v in zip(value.shape, value.valid, strict=True))

    def _require_slot(self, slot: int, value: Value) -> None:
        name = self.out.slot(slot)
        if slot < 0:
            self.out.emit(f"if {name} is None: raise KernelFault('carried between iterations')")
        elif slot not in self.arguments:
            blank = f"blank({self._whole_shape(value)}, {self.out.constant(value.dtype)})"
            self.out.emit(f"if {name} is None: {name} = {blank}")
        if slot in self.out.reshaped:
            name = f"seen_as({name}, {self._whole_shape(value)})"
        self.out.emit(f"t{value.id} = {name}")

    def _publish(self, value: Value, slots: tuple[int, ...]) -> None:
        source = f"t{value.id}"
        if slots and value not in self.in_place:
            # A copy, since the tensor that it may be a view of can be written later.
            copy = ".clone()" if self._needs_a_copy(value) else ""
            self.out.emit(f"{source} = fit({source}, {self._valid(value)}){copy}")
        for slot in slots:
            if slot not in self.arguments:
                self.out.emit(f"{self.out.slot(slot)} = {source}")
            elif slot != self.in_place[value]:
                target = f"seen_as({self.out.slot(slot)}, {source}.shape)"
                self._store(slot, f"{target}.copy_({source})")

    def _store(self, slot: int, region: str) -> None:
        """`region` is the source that writes a part of the slot, and gives that part."""
        index = self.out.graph.argument_slots.get(slot)
        watched = self.out.checked and index is not None
        self.out.emit(f"stored({index}, {region})" if watched else region)

    def _needs_a_copy(self, value: Value) -> bool:
        sources = {value, *(op.inputs[0] for op in self.pieces[value])}
        makers = [op for op in self.ops if op.opcode != "ASSEMBLE" and sources & {*op.outputs[:1]}]
        if any(op.attrs.get("isInplace") for op in makers):
            return False
        if any(op.opcode == "INDEX_OUTCAST" and op.outputs[0] in self.aliases for op in makers):
            return False  # it is still the memory that was updated
        stores = [op for op in self.ops if op.opcode in _STORES and op.inputs[0] in sources]
        return not (len(makers) == len(stores) == 1 and makers[0].opcode in _ALWAYS_NEW)

    def _op(self, op: Op) -> None:
        inputs = [f"t{value.id}" for value in op.inputs]
        if op.opcode == "OP_DUMP":
            self._print(op)
            return
        result = op.outputs[0]
        self._guard(op)
        if op.opcode in _STORES:
            self._assemble(op)
            return
        if op.opcode in ("VIEW", "VIEWS", "RESHAPE") and not op.attrs.get("IS_GLOBAL_INPUT"):
            self._bound_valid_shape(op)
        if op.opcode in ("VIEW", "VIEWS") and result.dtype == op.inputs[0].dtype:
            if self._is_later_piece(result):
                self._view_unless_empty(op)
                return
            source = self._view(op)
        elif op.opcode == "RESHAPE":
            shapes = f"{op.inputs[0].shape}, {result.shape}, {self._tuple(result.valid)}"
            source = f"reshape({inputs[0]}, {shapes})"
        else:
            if op.opcode == "INDEX_OUTCAST" and op.inputs[2] not in self.aliases:
                inputs[2] += ".clone()"  # only a slot's own tensor is updated in place
            if op.opcode in SHAPED:
                inputs.append(self._valid(result))
            if "DYN_SCALAR" in op.attrs:
                inputs.append(self._expr(op.attrs["DYN_SCALAR"]))
            function = self.out.constant(implementation(op, self.out.graph.name))
            source = f"{function}({', '.join(inputs)})"
        names = [
            f"t{value.id}" for value in op.outputs[: 2 if op.opcode in ("TOPK", "SORTUB") else 1]
        ]
        self.out.emit(f"{', '.join(names)} = {source}")

    def _valid(self, tile: Value) -> str:
        """A card cuts a valid shape to its tile, and scripts for one rely on that."""
        if not self.out.lenient:
            return self._tuple(tile.valid)
        sizes = zip(tile.valid, tile.shape, strict=True)
        return self._tuple(n if size < 0 else Apply("min", (n, size)) for n, size in sizes)

    def _bound_valid_shape(self, op: Op) -> None:
        out, tile = self.out, op.outputs[0]
        sizes = list(zip(tile.valid, tile.shape, strict=True))
        doubtful = [(n, size) for n, size in sizes if size >= 0 and not scalars.at_most(n, size)]
        if not doubtful:
            return
        tests = " or ".join(f"{self._expr(n)} > {size}" for n, size in doubtful)
        fault = f"overfull({self._tuple(tile.valid)}, {tile.shape})"
        if not out.lenient or op.opcode != "VIEW" or any(type(n) is int for n, _ in doubtful):
            out.emit(f"if {tests}: raise {fault}")
        elif out.checked:
            warning = out.constant(partial(_warn_of, out.graph.name, op.location))
            out.emit(f"if {tests}: {warning}({fault})")

    def _print(self, op: Op) -> None:
        out = self.out
        function = out.constant(printer(op, out.loops))
        values = f"{self._tuple(out.loops)}, {self._tuple(op.attrs['scalars'])}"
        tiles = ", ".join(f"t{value.id}" for value in op.inputs)
        out.emit(f"if {self._expr(op.attrs['condition'])}: {function}({values}, [{tiles}])")

    def _guard(self, op: Op) -> None:
        stored = op.opcode in _STORES and self.in_place.get(op.outputs[0]) in self.arguments
        # A scatter's result is the whole cache, whose other pages may well be unwritten.
        stored = stored and op.inputs[0] not in self.scattered
        values = op.inputs[:1] if stored else taint.must_be_clean(op)
        if self.out.checked and values:
            self.out.emit(f"untainted({', '.join(f't{value.id}' for value in values)})")
            self.out.guards[len(self.out.lines)] = op

    def _is_later_piece(self, value: Value) -> bool:
        local = (ops[1:] for target, ops in self.pieces.items() if target not in self.in_place)
        joined = any(op.inputs[0] is value for ops in local for op in ops)
        return joined and self.uses[value] == 1 and value not in self.live_slots

    def _view_unless_empty(self, op: Op) -> None:
        """Most pages of a short sequence's tile are empty, and their offsets need no look-up."""
        name = f"t{op.outputs[0].id}"
        self.out.emit(f"{name} = None")
        filled = " and ".join(f"{self._expr(size)} > 0" for size in op.outputs[0].valid)
        outside = dict(self.computed)
        with self.out.block(f"if {filled}:"):
            self.out.emit(f"{name} = {self._view(op)}")
        self.computed = outside

    def _view(self, op: Op) -> str:
        (source,), (result,) = op.inputs, op.outputs
        if op.attrs.get("IS_GLOBAL_INPUT") and source in self.aliases:
            return f"t{source.id}"
        name, valid = f"t{source.id}", self._valid(result)
        region = f"{name}, {self._tuple(op.offsets)}, {valid}"
        if op.opcode == "VIEWS":
            return f"regions({region}, {op.attrs['strides']})"
        text = f"view({region}, {source.shape})"
        if self.aliases.get(source) in self.in_place.values():
            return f"{text}.clone()"  # the body overwrites it
        moved = "".join(f" and not {self._expr(offset)}" for offset in op.offsets if offset)
        return f"{name} if {name}.shape == {valid}{moved} else {text}"

    def _assemble(self, op: Op) -> None:
        target = op.outputs[0]
        pieces = self.pieces[target]
        if target in self.in_place:
            slot, tile = self.in_place[target], f"t{op.inputs[0].id}"
            if op is pieces[0] and op.is_move and slot in self.arguments:
                shape = self._whole_shape(target)
                shapes = f"{shape}, {shape if pieces[1:] else f'{tile}.shape'}"
                self.out.emit(f"t{target.id} = destination({self.out.slot(slot)}, {shapes})")
            elif op is pieces[0]:
                self._require_slot(slot, target)
            accumulate = bool(op.attrs.get("atomic_add"))
            offsets = self._tuple(op.offsets)
            if op.opcode == "WRITES":
                places = f"regions(t{target.id}, {offsets}, {tile}.shape, {op.attrs['strides']})"
                self._store(slot, f"{places}.copy_({tile})")
            else:
                self._store(slot, f"write(t{target.id}, {offsets}, {tile}, {accumulate})")
        elif len(pieces) == 1 and not any(op.offsets):
            self.out.emit(f"t{target.id} = t{op.inputs[0].id}")
        elif op is pieces[-1]:
            parts = ", ".join(f"({self._tuple(p.offsets)}, t{p.inputs[0].id})" for p in pieces)
            axes = {axis for piece in pieces for axis, at in enumerate(piece.offsets) if at}
            start = f"concatenate({axes.pop()}, " if len(axes) == 1 else "assemble("
            self.out.emit(f"t{target.id} = {start}{target.shape}, {parts})")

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
