"""The race check of one launch that PyPTO's runtime has stitched."""

from dataclasses import replace

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.graph.adapter.process import MOST_BODIES_IN_A_STITCH
from zoo_ascend.graph.ir import Graph
from zoo_ascend.races.accesses import Memory, StitchAccesses
from zoo_ascend.races.findings import LaunchCheck, Race
from zoo_ascend.races.ports import Ports
from zoo_ascend.races.search import StitchSearch
from zoo_ascend.races.steering import steering_races
from zoo_ascend.stitching import StitchedLaunch

_FEWER_BODIES = (
    f"Keep stitch_function_max_num at {MOST_BODIES_IN_A_STITCH} or less, and so too "
    "stitch_function_num_initial with its steps."
)


def check_launch(
    graph: Graph, arguments: LaunchArguments, launch: StitchedLaunch, ports: Ports
) -> LaunchCheck:
    placements = arguments.placements
    races = list(steering_races(graph, placements, [t.shape for t in arguments.tensors]))
    if launch.overflowed:
        races.append(Race("stitch overflow", "", "", graph.source, graph.source, _FEWER_BODIES))
    written = {placements[index].buffer for index in graph.written_arguments()}
    memory = Memory(launch.argument_at, graph.arguments, placements, written)
    harmless: list[Race] = []
    for stitch, logs in zip(launch.stitches, launch.body_logs, strict=True):
        accesses = StitchAccesses(stitch, logs, ports, memory)
        for race, is_harmless in StitchSearch(stitch, accesses).races():
            (harmless if is_harmless else races).append(race)
    return LaunchCheck(
        _distinct(races, graph),
        _distinct(harmless, graph),
        launch.workspace_bytes,
        launch.metadata_bytes,
    )


def _distinct(races: list[Race], graph: Graph) -> list[Race]:
    """The first for each pair of lines, since later stitches repeat a loop's races."""
    firsts: dict[object, Race] = {}
    for race in races:
        firsts.setdefault((race.kind, race.tensor, race.first, race.second), race)
    return [replace(race, kernel=graph.name) for race in firsts.values()]
