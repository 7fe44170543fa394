"""Drop what no result depends on: PyPTO exports every Python variable that outlives a body."""

from collections.abc import Collection
from dataclasses import replace

from zoo_ascend.graph.ir import Body, Graph, Port, with_bodies
from zoo_ascend.graph.parse import producers_needed


def pruned(graph: Graph) -> Graph:
    read = {slot for body in graph.bodies() for port in body.reads for slot in port.slots}
    wanted = read | graph.argument_slots.keys()
    wanted |= {slot for slot, owner in graph.memory_owners().items() if owner in wanted}
    return replace(graph, nodes=with_bodies(graph.nodes, lambda body: _pruned(body, wanted)))


def _pruned(body: Body, wanted: Collection[int]) -> Body:
    """A dead port stays, with no slots: a computed scalar names its port by position."""
    writes = tuple(Port(p.value, tuple(s for s in p.slots if s in wanted)) for p in body.writes)
    needed = {port.value for port in writes if port.slots}
    live = []
    for op in reversed(body.ops):
        if op.opcode in ("INDEX_OUTCAST", "OP_DUMP") or needed.intersection(op.outputs):
            live.append(op)
            needed.update(producers_needed(op, writes))
    return Body(body.reads, writes, tuple(reversed(live)))
