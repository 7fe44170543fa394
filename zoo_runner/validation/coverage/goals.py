"""What a kernel can do, read from its graph: the goals that a validation should reach."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Apply, Body, Branch, Expr, Graph, Loop, Op
from zoo_runner.execution.tiles import tiling_of
from zoo_runner.validation.coverage import expressions

Kind = Literal["launch", "loop", "branch", "tile", "threshold", "value", "choice", "engine"]

_CLAMPS = {"MINS": "minimum", "MINIMUM": "minimum", "MAXS": "maximum", "MAXIMUM": "maximum"}
_CLAMPS |= {"RELU": "relu"}
_SELECTS = ("WHERE_TT", "WHERE_TS", "WHERE_ST", "WHERE_SS")
_HIDING = -1e4  # what an additive mask holds, or less, where it hides a score
_POSITIONS = {"RUNTIME_IsLoopBegin": "the first iteration", "RUNTIME_IsLoopEnd": "the last"}


@dataclass(frozen=True)
class Goal:
    """The same line of the same kernel is one goal at every width, and in every dtype."""

    kernel: str
    source: str
    kind: Kind
    what: str
    """Said of a goal that was missed."""


@dataclass(frozen=True)
class ScalarGoal:
    """It is reached once `expr` lies from `least` to `most`."""

    goal: Goal
    expr: Expr
    least: float
    most: float

    @property
    def possible(self) -> bool:
        low, high = expressions.value_range(self.expr)
        overlap = max(low, self.least) <= min(high, self.most)
        return overlap and expressions.depends_on_the_step(self.expr)


@dataclass(frozen=True)
class ValueGoals:
    """`binding` takes an op's operands and then its result, and marks where it had an effect."""

    binds: Goal
    passes: Goal
    binding: Callable[..., Tensor]


def variant_of(call: Call) -> str:
    """A launch's options and tiling, in words that follow the kernel's name."""
    chosen = {**call.options, **tiling_of(call.kernel)}
    return " with " * bool(chosen) + ", ".join(f"{key}={value!r}" for key, value in chosen.items())


def launch_goal(name: str, call: Call) -> Goal:
    what = f"it was never launched{variant_of(call)} at the model's own sizes"
    return Goal(name, call.signature.source, "launch", what)


def loop_goals(graph: Graph, loop: Loop) -> Iterator[ScalarGoal]:
    """A loop whose bounds are constants has no goal: it runs as it always will."""
    span = Apply("-", (loop.end, loop.begin))
    trips = Apply("/", (Apply("+", (span, Apply("-", (loop.step, 1)))), loop.step))
    for what, least, most in (("exactly once", 1, 1), ("three times or more", 3, float("inf"))):
        goal = Goal(graph.name, loop.location, "loop", f"the loop never ran {what}")
        yield ScalarGoal(goal, trips, least, most)
    for bound in (loop.begin, loop.end):
        yield from _thresholds(graph, loop.location, bound)


def branch_goal(graph: Graph, loop: Loop, branch: Branch) -> Goal:
    def described(number: int, condition: Expr, wanted: bool) -> str:
        if isinstance(condition, Apply) and condition.function in _POSITIONS:
            return f"it is{'' if wanted else ' not'} {_POSITIONS[condition.function]}"
        return f"its condition {number} is {str(wanted).lower()}"

    where = " and ".join(described(n, *pair) for n, pair in enumerate(branch.conditions, start=1))
    return Goal(graph.name, loop.location, "branch", f"the loop never took the path where {where}")


def body_goals(graph: Graph, body: Body) -> Iterator[ScalarGoal]:
    names = _argument_names(graph, body)
    # A paged gather looks up single entries of its block table, however many are valid.
    tables = {op.inputs[2] for op in body.ops if op.opcode in ("GATHER_IN_UB", "GATHER_IN_L1")}
    for op in body.ops:
        for expr in (*op.offsets, op.attrs.get("DYN_SCALAR", 0)):
            yield from _thresholds(graph, op.location, expr)
        if op.opcode != "VIEW" or op.attrs.get("IS_GLOBAL_INPUT") or op.outputs[0] in tables:
            continue
        tile = op.outputs[0]
        name = f"tile of {names[op.inputs[0].id]}" if op.inputs[0].id in names else "tile"
        for axis, (size, valid) in enumerate(zip(tile.shape, tile.valid, strict=True)):
            yield from _thresholds(graph, op.location, valid)
            for state, least, most in (("full", size, size), ("ragged", 1, size - 1)):
                what = f"the {name} was never {state} on axis {axis}"
                if size > 1:
                    yield ScalarGoal(
                        Goal(graph.name, op.location, "tile", what), valid, least, most
                    )


def _argument_names(graph: Graph, body: Body) -> dict[int, str]:
    """By the id of each value that is a whole argument."""
    slots = graph.argument_slots
    names = {
        port.value.id: graph.arguments[slots[port.slots[0]]]
        for port in body.reads
        if port.slots[0] in slots
    }
    for op in body.ops:
        if op.attrs.get("IS_GLOBAL_INPUT") and op.inputs[0].id in names:
            names[op.outputs[0].id] = names[op.inputs[0].id]
    return names


def _thresholds(graph: Graph, location: str, expr: Expr) -> Iterator[ScalarGoal]:
    """A clamp on a position, such as a window's. One that moves with a loop is a tile's edge."""
    for clamp in expressions.parts(expr):
        limits = [operand for operand in clamp.operands if isinstance(operand, int)]
        clamped = [operand for operand in clamp.operands if not isinstance(operand, int)]
        if clamp.function not in ("min", "max") or (len(limits), len(clamped)) != (1, 1):
            continue
        if expressions.moves_with_a_loop(clamp):
            continue
        (limit,), name = limits, f"the {clamp.function} of a scalar and {limits[0]:,}"
        for side, least, most in (
            ("below", -float("inf"), limit - 1),
            ("above", limit + 1, float("inf")),
        ):
            goal = Goal(graph.name, location, "threshold", f"{name} never met one {side} that")
            yield ScalarGoal(goal, clamped[0], least, most)


def value_goals(graph: Graph, body: Body) -> Iterator[tuple[Op, ValueGoals]]:
    """The clamps and masks. An addition is a mask if it reads an argument with that in its name."""
    masks = {id for id, name in _argument_names(graph, body).items() if "mask" in name}
    for op in body.ops:
        if op.opcode == "VIEW" and op.inputs[0].id in masks:
            masks.add(op.outputs[0].id)
        masked = [index for index, value in enumerate(op.inputs) if value.id in masks]
        binding: Callable[..., Tensor]
        if op.opcode in _CLAMPS:
            name, binding = _CLAMPS[op.opcode], _changed
            words = "never changed a value", "never left a value as it was"
        elif op.opcode in _SELECTS:
            name, binding = "where", lambda condition, *_: condition.bool()
            words = "never met a true condition", "never met a false condition"
        elif op.opcode == "ADD" and masked:
            name, binding = "mask", lambda *tensors, at=masked[0]: tensors[at] <= _HIDING
            words = "never hid a value", "never let a value through"
        else:
            continue
        binds, passes = (Goal(graph.name, op.location, "value", f"the {name} {w}") for w in words)
        yield op, ValueGoals(binds, passes, binding)


def _changed(x: Tensor, *others: Tensor) -> Tensor:
    result = others[-1]
    common = tuple(slice(min(sizes)) for sizes in zip(x.shape, result.shape, strict=True))
    return x[common] != result[common]
