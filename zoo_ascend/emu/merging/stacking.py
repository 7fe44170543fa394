"""Merge iterations by stacking their tiles on a new first axis, as for the heads of attention."""

import math
from collections.abc import Collection
from dataclasses import replace

from zoo_ascend.emu.merging.independence import first_iteration, require, slope, strides
from zoo_ascend.emu.opcodes import POINTWISE, REDUCTIONS
from zoo_ascend.graph.ir import Body, Expr, Loop, Op, Port, Value, with_bodies, with_nodes

_MOST_ELEMENTS = 2**22  # of one stack: past this, tiles are large enough by themselves
_TYPICAL_SIZE = 128  # of an axis that was widened
_SAME_WITH_A_FIRST_AXIS = (*POINTWISE, "EXPAND", "FILLPAD", "RESHAPE", "VEC_DUP")


def stacked_slot(slot: int) -> int:
    """Negative. The generated code faults if one is read before its iteration has written it."""
    return -1 - slot


def stacked(loop: Loop, private: Collection[int]) -> Loop:
    stacking = _Stacking(loop, private)
    return first_iteration(with_nodes(loop, lambda nodes: with_bodies(nodes, stacking.body)))


class _Stacking:
    """Adds two opcodes. VIEWS and WRITES are VIEW and ASSEMBLE, repeated at `strides` apart."""

    def __init__(self, loop: Loop, private: Collection[int]) -> None:
        require(isinstance(loop.begin, int) and isinstance(loop.end, int))
        self.loop, self.private = loop, private
        self.count = len(range(loop.begin, loop.end, loop.step))  # type: ignore[arg-type]
        self.new: dict[Value, Value] = {}
        self.stores: dict[int, tuple[int, Expr]] = {}  # slot -> its axis and offset

    def _stack(self, value: Value) -> Value:
        if value not in self.new:
            elements = math.prod(_TYPICAL_SIZE if size < 0 else size for size in value.shape)
            require(self.count * elements <= _MOST_ELEMENTS)
            require(all(slope(size, self.loop.variable) == 0 for size in value.valid))
            shape, valid = (self.count, *value.shape), (self.count, *value.valid)
            # A new name, since a shared tensor and its stack can both be in use.
            self.new[value] = Value(value.id + 10**9, value.dtype, shape, valid)
        return self.new[value]

    def _port(self, port: Port) -> Port:
        private = [slot in self.private for slot in port.slots]
        if not any(private):
            return port
        require(all(private))
        return Port(self._stack(port.value), tuple(map(stacked_slot, port.slots)))

    def body(self, body: Body) -> Body:
        reads, writes = (tuple(map(self._port, ports)) for ports in (body.reads, body.writes))
        shared = {port.value for port in reads if port.slots[0] >= 0}
        outputs = {port.value: port.slots for port in writes if port.slots and port.slots[0] >= 0}
        carried = {port.value for port in body.writes if port.slots} - outputs.keys()
        ops: list[Op] = []
        for op in body.ops:
            result = op.outputs[0]
            require(len(op.outputs) == 1 and not (result in carried and op.attrs.get("dassemble")))
            if op.attrs.get("IS_GLOBAL_INPUT") and op.inputs[0] in shared:
                shared.add(result)
                ops.append(op)
            elif op.opcode == "VIEW" and op.inputs[0] in shared:
                ops.append(self._views(op, op.inputs[0], result, op.offsets))
            else:
                for value in shared.intersection(op.inputs):
                    ops.append(self._views(op, value, value, (0,) * len(value.shape)))  # noqa: PERF401
                ops.append(self._writes(op, outputs[result]) if result in outputs else self._op(op))
        return Body(reads, writes, tuple(ops))

    def _views(self, op: Op, source: Value, tile: Value, offsets: tuple[Expr, ...]) -> Op:
        require(source.dtype == tile.dtype)
        attrs = {"strides": tuple(strides(offsets, self.loop))}
        return Op("VIEWS", (source,), (self._stack(tile),), attrs, offsets, op.location)

    def _writes(self, op: Op, slots: tuple[int, ...]) -> Op:
        """Iterations must write apart, so that their order cannot matter."""
        require(op.opcode == "ASSEMBLE")
        steps, tile = strides(op.offsets, self.loop), op.inputs[0]
        apart = [axis for axis, step in enumerate(steps) if 0 < tile.shape[axis] <= step]
        require(apart)
        place = apart[0], op.offsets[apart[0]]
        require(all(self.stores.setdefault(slot, place) == place for slot in slots))
        attrs = {**op.attrs, "strides": tuple(steps)}
        return replace(op, opcode="WRITES", inputs=(self._stack(tile),), attrs=attrs)

    def _op(self, op: Op) -> Op:
        attrs, offsets = dict(op.attrs), op.offsets
        if op.opcode in ("VIEW", "ASSEMBLE"):
            require(not any(strides(offsets, self.loop)))
            require(op.inputs[0].dtype == op.outputs[0].dtype)
            offsets = (0, *offsets)
        elif op.opcode in REDUCTIONS:
            attrs["AXIS"] = attrs["AXIS"] % len(op.inputs[0].shape) + 1
        elif op.opcode == "A_MUL_B":
            require([len(value.shape) for value in op.inputs] == [2, 2])
        else:
            require(op.opcode in _SAME_WITH_A_FIRST_AXIS and not attrs.get("isInplace"))
        inputs, outputs = (tuple(map(self._stack, side)) for side in (op.inputs, op.outputs))
        return Op(op.opcode, inputs, outputs, attrs, offsets, op.location)
