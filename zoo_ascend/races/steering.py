"""Tables that steer a launch. The control CPU reads them as it builds tasks, and waits for none."""

from collections.abc import Iterator, Mapping, Sequence

from zoo_ascend.arguments import Placement
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_ascend.graph.ir import Body, Graph, table_reads, walk
from zoo_ascend.races.findings import Race

_CURE = "Write the table in an earlier launch: submit_before_loop does not hold the CPU back."
_EARLY_READ_CURE = (
    "In a replayed graph that CPU starts before the earlier launch has ended. Begin this launch "
    "with a loop body that reads the table for an offset, at which it does wait."
)


def steering_races(
    graph: Graph, placements: Sequence[Placement], shapes: Sequence[Sequence[int]]
) -> Iterator[Race]:
    """This needs no compile."""
    reads: dict[int, str] = {}
    for table, line in (read for node in walk(graph.nodes) for read in table_reads(node)):
        reads.setdefault(_index_of(graph, table), line)
    for table, read_at in reads.items():
        for written, written_at in graph.argument_stores.items():
            a, b = placements[written], placements[table]
            if a.buffer == b.buffer and a.start < b.stop and b.start < a.stop:
                name = "/".join(dict.fromkeys(graph.arguments[at] for at in (written, table)))
                region = f"[{', '.join(f'0:{size}' for size in shapes[written])}]"
                yield Race("steering", name, region, written_at, read_at, _CURE)


def early_read_races(graph: Graph, written_earlier: Mapping[int, str]) -> Iterator[Race]:
    """In a replayed graph, where `written_earlier` has the line that wrote each of some arguments.

    There the control CPU starts at once. It waits for the earlier launches before it builds a body
    that reads a table, but in 0.2.0 not before a loop bound that does.
    """
    for node in () if SINCE_0_2_1 else walk(graph.nodes):
        for table, read_at in table_reads(node):
            if isinstance(node, Body):
                return
            if written_at := written_earlier.get(index := _index_of(graph, table)):
                name, cure = graph.arguments[index], _EARLY_READ_CURE
                yield Race("steering", name, "", written_at, read_at, cure, kernel=graph.name)


def _index_of(graph: Graph, table: object) -> int:
    return graph.arguments.index(str(table).removeprefix("ARG_"))
