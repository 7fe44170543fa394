"""Tables that steer a launch. The control CPU reads them as it builds tasks, and waits for none."""

from collections.abc import Iterator, Sequence

from zoo_ascend.arguments import Placement
from zoo_ascend.graph.ir import Body, Graph, table_reads, walk
from zoo_ascend.races.findings import Race

_CURE = "Write the table in an earlier launch: submit_before_loop does not hold the CPU back."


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


def tables_read_early(graph: Graph) -> dict[int, str]:
    """The tables, each with its line, that may be read before earlier launches have ended.

    In a replayed graph, PyPTO's control CPU starts at once. It waits for the launch's turn before
    a body that reads a table, but not before a loop bound or a branch that does.
    """
    early: dict[int, str] = {}
    for node in walk(graph.nodes):
        for table, line in table_reads(node):
            if isinstance(node, Body):
                return early
            early.setdefault(_index_of(graph, table), line)
    return early


def _index_of(graph: Graph, table: object) -> int:
    return graph.arguments.index(str(table).removeprefix("ARG_"))
