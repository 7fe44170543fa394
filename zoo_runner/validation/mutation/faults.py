"""The faults that can be planted in a graph. Each keeps its types and shapes."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from zoo_ascend.graph.ir import Apply, Body, Graph, Loop, Node, Op, with_nodes
from zoo_runner.validation.coverage.expressions import value_range
from zoo_runner.validation.coverage.goals import Goal, branch_goal

_ORDERED = ("SUB", "DIV", "CMP", "A_MUL_B", "POW")
_PLUMBING = ("VIEW", "ASSEMBLE", "RESHAPE", "REGISTER_COPY", "CAST", "EXPAND")
_EQUALITIES = (0, 1)  # among PyPTO's comparisons
_CONSTANT_FACTOR = 1.25
_STANDS_FOR_INFINITY = 1e20  # any constant as large, or as small as its inverse, does the same


@dataclass(frozen=True)
class Fault:
    source: str
    kind: str
    change: str
    runs: bool
    plant: Callable[[], Graph]


def faults_in(graph: Graph, taken: Collection[Goal]) -> Iterator[Fault]:
    """`taken` holds the paths through its loops that have run."""

    def within(nodes: Iterable[Node], runs: bool) -> Iterator[Fault]:
        for node in nodes:
            if isinstance(node, Loop):
                entered = [
                    not branch.conditions or branch_goal(graph, node, branch) in taken
                    for branch in node.branches
                ]
                for kind, change, loop in _loop_faults(node, entered):
                    plant = partial(_with_node, graph, node, loop)
                    yield Fault(node.location, kind, change, runs, plant)
                for branch, own in zip(node.branches, entered, strict=True):
                    yield from within(branch.nodes, runs and own)
            else:
                for op in node.ops:
                    for kind, change, wrong in _op_faults(op, node):
                        plant = partial(_with_op, graph, node, op, wrong)
                        yield Fault(op.location, kind, change, runs, plant)

    return within(graph.nodes, True)


def _loop_faults(loop: Loop, entered: list[bool]) -> Iterator[tuple[str, str, Loop]]:
    if (loop.begin, loop.end) != (0, 1):  # PyPTO puts every kernel in such a loop
        short = replace(loop, end=Apply("-", (loop.end, loop.step)))
        yield "loop", "the loop ends an iteration early", short
    for number, branch in enumerate(loop.branches):
        if sum(entered) > entered[number]:  # forcing the only path that runs changes nothing
            forced = replace(loop, branches=(replace(branch, conditions=()),))
            yield "branch", f"the loop always takes path {number + 1} of {len(entered)}", forced


def _op_faults(op: Op, body: Body) -> Iterator[tuple[str, str, Op]]:
    if not op.outputs:
        return
    result, scalar = op.outputs[0], op.attrs.get("SCALAR")
    if scalar and result.dtype.is_floating_point and not _is_a_sentinel(value := scalar["value"]):
        wrong = value * _CONSTANT_FACTOR or _CONSTANT_FACTOR - 1
        attrs = {**op.attrs, "SCALAR": {**scalar, "value": wrong}}
        change = f"{op.opcode} has {wrong:g} in place of {value:g}"
        yield "constant", change, replace(op, attrs=attrs)
    for axis in _axes_that_can_shift(op):
        offsets = list(op.offsets)
        offsets[axis] = Apply("+", (offsets[axis], 1))
        change = f"{op.opcode}'s offset on axis {axis} is 1 too large"
        yield "offset", change, replace(op, offsets=tuple(offsets))
    alike = [v for v in op.inputs if (v.shape, v.dtype) == (result.shape, result.dtype)]
    if alike and len(op.outputs) == 1 and op.opcode not in _PLUMBING:
        copy = replace(op, opcode="REGISTER_COPY", inputs=(alike[0],), attrs={})
        yield "drop", f"{op.opcode} is dropped", copy
    if op.opcode in _ORDERED and len(set(op.inputs)) == 2 and _can_swap(op, body):
        yield "swap", f"{op.opcode}'s operands are swapped", replace(op, inputs=op.inputs[::-1])


def _is_a_sentinel(value: float) -> bool:
    return abs(value) >= _STANDS_FOR_INFINITY or 0 < abs(value) <= 1 / _STANDS_FOR_INFINITY


def _axes_that_can_shift(op: Op) -> list[int]:
    """Where a tile is a part of a tensor. PyPTO's own views of a whole one have no offset."""
    if op.opcode not in ("VIEW", "ASSEMBLE") or op.attrs.get("IS_GLOBAL_INPUT"):
        return []
    sizes = zip(op.inputs[0].shape, op.outputs[0].shape, op.offsets, strict=False)
    return [axis for axis, (a, b, at) in enumerate(sizes) if a != b or value_range(at) != (0, 0)]


def _can_swap(op: Op, body: Body) -> bool:
    """A difference has no order if only its size is used, or whether it is zero."""
    if op.opcode == "A_MUL_B":
        return op.inputs[0].shape == op.inputs[1].shape
    users = [user for user in body.ops if op.outputs[0] in user.inputs]
    return op.opcode != "SUB" or not all(map(_ignores_the_sign, users))


def _ignores_the_sign(op: Op) -> bool:
    if op.opcode == "CMPS":
        return op.attrs["cmp_operation"] in _EQUALITIES and op.attrs["SCALAR"]["value"] == 0
    return op.opcode == "ABS"


def _with_op(graph: Graph, body: Body, right: Op, wrong: Op) -> Graph:
    ops = tuple(wrong if op is right else op for op in body.ops)
    return _with_node(graph, body, replace(body, ops=ops))


def _with_node(graph: Graph, right: Node, wrong: Node) -> Graph:
    def changed(node: Node) -> Node:
        if node is right:
            return wrong
        if isinstance(node, Loop):
            return with_nodes(node, lambda nodes: tuple(map(changed, nodes)))
        return node

    return replace(graph, nodes=tuple(map(changed, graph.nodes)))
