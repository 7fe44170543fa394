"""Run a loop's independent iterations as one: a tile suits the card, but is tiny for torch.

A merged loop never reads an argument that it writes. So if it faults, the loop can run again as it
was written, and report the fault as it would have.
"""

from contextlib import suppress

from zoo_ascend.emu.merging.independence import Unmergeable, private_slots
from zoo_ascend.emu.merging.stacking import stacked
from zoo_ascend.emu.merging.widening import widened
from zoo_ascend.graph.ir import Graph, Loop, Node, with_nodes

# The rewrites know the common forms of a graph. One that trips them up is not the kernel's fault.
_CANNOT_GO_ON = (Unmergeable, LookupError, ValueError, TypeError)


def merged(loop: Loop, graph: Graph) -> Loop | None:
    """A loop of at most one iteration that does the same, if there is one."""
    bounds = loop.begin, loop.end, loop.step
    if all(isinstance(bound, int) for bound in bounds) and len(range(*bounds)) < 2:  # type: ignore[arg-type]
        return None

    def inner(node: Node) -> Node:
        if not isinstance(node, Loop):
            return node
        return merged(node, graph) or with_nodes(node, lambda nodes: tuple(map(inner, nodes)))

    with suppress(*_CANNOT_GO_ON):
        private = private_slots(loop, graph)
        loop = with_nodes(loop, lambda nodes: tuple(map(inner, nodes)))
        if not private:
            with suppress(*_CANNOT_GO_ON):
                return widened(loop)
        return stacked(loop, private)
    return None
