"""PyPTO's simulator logs every instruction in memory: an MoE layer would take tens of gigabytes."""

from dataclasses import replace
from pathlib import Path

from zoo_core.analysis.floor import Work, least_work
from zoo_core.graph.call import Call
from zoo_core.graph.ir import Apply, Graph, Loop
from zoo_core.platforms.cost import Cost, simulate

_MOST_STREAMED = 750_000_000  # about 4 GB of log


def simulate_within_memory(
    graph: Graph, call: Call, work: Work, trace_stem: Path | None
) -> tuple[Cost, Cost]:
    """The launch's cost, and the run that it rests on: the same object unless extrapolated.

    A launch that is too large is run on two leading parts of its outermost dynamic loop, and the
    line through those two results is followed out to the whole.
    """
    bound = _dynamic_bound(graph)
    if work.streamed > _MOST_STREAMED and bound:
        length = call.tensors[bound[0]].shape[bound[1]] * _MOST_STREAMED // work.streamed
        small, large = (_shortened(call, *bound, max(n, 1)) for n in (length // 2, length))
        near, far = (least_work(graph, part.tensors).streamed for part in (small, large))
        if 0 < near < far:
            first, second = simulate(small), simulate(large, trace_stem)
            beyond = (work.streamed - far) / (far - near)
            totals = {
                name: round(getattr(second, name) * (1 + beyond) - getattr(first, name) * beyond)
                for name in ("cycles", "bytes", "edges", "tasks")
            }
            return Cost(**totals, swimlane=[]), second
    whole = simulate(call, trace_stem)
    return whole, whole


def _dynamic_bound(graph: Graph) -> tuple[int, int] | None:
    """The argument and axis that the outermost such loop runs over."""
    for node in graph.walk():
        end = node.end if isinstance(node, Loop) else None
        if isinstance(end, Apply) and end.function == "RUNTIME_GetInputShapeDim":
            name, axis = end.operands
            assert isinstance(axis, int)
            return graph.arguments.index(str(name).removeprefix("ARG_")), axis
    return None


def _shortened(call: Call, argument: int, axis: int, length: int) -> Call:
    tensors = list(call.tensors)
    tensors[argument] = tensors[argument].narrow(axis, 0, length).contiguous()
    return replace(call, tensors=tensors)
