"""Merge iterations whose tiles lie side by side into one tile, as wide as they all are."""

from dataclasses import replace

from zoo_ascend.emu.merging.independence import (
    Unmergeable,
    first_iteration,
    require,
    slope,
    strides,
)
from zoo_ascend.emu.opcodes import POINTWISE, REDUCTIONS
from zoo_ascend.graph.ir import Apply, Body, Expr, Loop, Op, Value, with_bodies, with_nodes


def widened(loop: Loop) -> Loop:
    widening = _Widening(loop)
    return first_iteration(with_nodes(loop, lambda nodes: with_bodies(nodes, widening.body)))


class _Widening:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        span = Apply("-", (Apply("+", (loop.end, loop.step)), Apply("+", (loop.begin, 1))))
        self.count = Apply("/", (span, loop.step))
        self.axes: dict[Value, int] = {}  # along which each value's iterations lie
        self.new: dict[Value, Value] = {}
        self.stores: dict[int, tuple[int, Expr]] = {}  # slot -> its axis and offset

    def body(self, body: Body) -> Body:
        outputs = {port.value: port.slots for port in body.writes}
        ops = []
        for op in body.ops:
            result = op.outputs[0]
            if op.opcode == "ASSEMBLE" and result in outputs:
                self._check_store(op, outputs[result])
            elif (axis := self._axis_of(op)) is not None:
                self._widen(result, axis)
            else:
                require(result not in outputs and self._is_fixed(*result.valid))
            inputs = tuple(self.new.get(value, value) for value in op.inputs)
            ops.append(replace(op, inputs=inputs, outputs=(self.new.get(result, result),)))
        return replace(body, ops=tuple(ops))

    def _is_fixed(self, *exprs: Expr) -> bool:
        return all(slope(expr, self.loop.variable) == 0 for expr in exprs)

    def _moving_axis(self, offsets: tuple[Expr, ...], tile: Value) -> int | None:
        moving = [(axis, by) for axis, by in enumerate(strides(offsets, self.loop)) if by]
        require(len(moving) < 2 and all(tile.shape[axis] == by for axis, by in moving))
        return moving[0][0] if moving else None

    def _check_store(self, op: Op, slots: tuple[int, ...]) -> None:
        """Iterations must write apart, so that their order cannot matter."""
        axis = self.axes.get(op.inputs[0])
        if axis is None or axis != self._moving_axis(op.offsets, op.inputs[0]):
            raise Unmergeable
        place = axis, op.offsets[axis]
        require(all(self.stores.setdefault(slot, place) == place for slot in slots))

    def _axis_of(self, op: Op) -> int | None:
        result, axes = op.outputs[0], [self.axes.get(value) for value in op.inputs]
        if op.opcode == "VIEW" and axes == [None]:
            require(result.dtype == op.inputs[0].dtype)
            return self._moving_axis(op.offsets, result)
        require(self._is_fixed(*op.offsets) and len(op.outputs) == 1)
        if all(axis is None for axis in axes):
            require(op.opcode in (*POINTWISE, *REDUCTIONS, "A_MUL_B", "VEC_DUP"))
            return None
        if op.opcode == "A_MUL_B":
            return _product_axis(op, axes)
        require(all(len(value.shape) == len(result.shape) for value in op.inputs))
        axis = next(axis for axis in axes if axis is not None)
        for value, own in zip(op.inputs, axes, strict=True):
            tiled = own == axis and value.shape[axis] == result.shape[axis]
            require(tiled or (own is None and value.shape[axis] == 1))
        if op.opcode in ("VIEW", "ASSEMBLE"):
            require(self.axes.get(result, axis) == axis)
            require(op.offsets[axis] == 0 and result.dtype == op.inputs[0].dtype)
        elif op.opcode in REDUCTIONS:
            require(op.attrs["AXIS"] % len(result.shape) != axis)
        else:
            require(op.opcode in POINTWISE)
        return axis

    def _widen(self, value: Value, axis: int) -> None:
        if value in self.new:  # a later piece of it
            return
        shape, valid = list(value.shape), list(value.valid)
        shape[axis], valid[axis] = -1, self._total(valid[axis], shape[axis])
        require(self._is_fixed(*valid[:axis], *valid[axis + 1 :]))
        self.axes[value] = axis
        self.new[value] = replace(value, shape=tuple(shape), valid=tuple(valid))

    def _total(self, valid: Expr, tile: int) -> Expr:
        """The sum of all iterations' valid sizes, where full tiles come before a ragged one."""
        step = int(self.loop.step)  # type: ignore[arg-type]

        def moves(expr: Expr, by: int) -> bool:
            return (slope(expr, self.loop.variable) or 0) * step == by

        match valid:
            case int() if valid == tile:
                return Apply("*", (self.count, tile))
            case Apply("min", (left, right)) if right == tile and moves(left, -tile):
                return Apply("min", (left, self._total(tile, tile)))
            case Apply("min", (Apply("max", (left, 0)) as clipped, right)) if (
                right == tile and moves(left, -tile)  # as CANN 9.2 simplifies the next case
            ):
                return Apply("min", (clipped, self._total(tile, tile)))
            case Apply("RUNTIME_GetViewValidShapeDim" as name, (source, start, size)) if (
                size == tile
            ):
                if self._is_fixed(source) and moves(start, tile):
                    return Apply(name, (source, start, self._total(tile, tile)))
                if start == 0:
                    return self._total(source, tile)
        raise Unmergeable


def _product_axis(op: Op, axes: list[int | None]) -> int:
    """Rows of the left operand, or columns of the right, but never the axis that is summed."""
    require(len(op.outputs[0].shape) == 2)
    if axes == [int(op.attrs["trans_a"]), None]:
        return 0
    require(axes == [None, 1 - op.attrs["trans_b"]])
    return 1
