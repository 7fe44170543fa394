"""The races and the simulated time of each kernel that a script launches on the stand-in card."""

from dataclasses import dataclass
from functools import partial

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.compiled_copy import Compiled
from zoo_ascend.graph.ir import Graph
from zoo_ascend.lowering import CompiledProgram
from zoo_ascend.races.findings import LaunchCheck, Race
from zoo_ascend.races.launches import recall, remember
from zoo_ascend.stand_in import KernelLog, Launches
from zoo_core.errors import Finding, ZooError
from zoo_runner.profiling.kernels import KernelProfile, profile_launch

_Result = tuple[KernelProfile | None, LaunchCheck]


@dataclass
class Examined:
    """The launches of a kernel that PyPTO's runtime would stitch alike."""

    shapes: dict[str, list[int]]
    profile: KernelProfile | None
    check: LaunchCheck
    launches: int = 0


@dataclass
class ScriptKernel:
    """All the kernels of one source, since a factory makes many."""

    name: str
    source: str
    log: KernelLog
    examined: list[Examined]
    unexamined: list[Finding]  # why a launch could not be compiled

    @property
    def timed(self) -> list[tuple[KernelProfile, int]]:
        """Each distinct profile with its count of launches, those that take longest first."""
        timed = [(one.profile, one.launches) for one in self.examined if one.profile]
        return sorted(timed, key=lambda pair: -pair[0].estimate_cycles * pair[1])

    @property
    def total_microseconds(self) -> float:
        return sum(profile.microseconds * launches for profile, launches in self.timed)

    @property
    def races(self) -> list[Race]:
        return list(dict.fromkeys(race for one in self.examined for race in one.check.races))


class ScriptLaunches:
    """Watches the stand-in's launches, if there are races to refuse or times to take."""

    def __init__(self, launches: Launches, *, timed: bool) -> None:
        self._launches, self._timed = launches, timed
        self._examined: dict[tuple[Graph, str], Examined] = {}
        self._uncompilable: dict[Graph, Finding] = {}
        if launches.checks or timed:
            launches.watcher = self._launching

    @property
    def kernels(self) -> list[ScriptKernel]:
        """The longest first."""
        kernels = {key: ScriptKernel(*key, log, [], []) for key, log in self._launches.logs.items()}
        for (graph, _), examined in self._examined.items():
            kernels[graph.name, graph.source].examined.append(examined)
        for graph, finding in self._uncompilable.items():
            kernels[graph.name, graph.source].unexamined.append(finding)
        return sorted(kernels.values(), key=lambda kernel: -kernel.total_microseconds)

    def _launching(self, graph: Graph, arguments: LaunchArguments, compiled: Compiled) -> None:
        if graph in self._uncompilable:
            return
        if (key := (graph, arguments.digest)) not in self._examined:
            try:
                result = self._examine(graph, arguments, compiled)
            except ZooError as error:
                unchecked = Finding("unchecked", graph.source, str(error), severity="warning")
                self._uncompilable[graph] = next(iter(error.findings), unchecked)
                return
            shapes = (list(tensor.shape) for tensor in arguments.tensors)
            self._examined[key] = Examined(dict(zip(graph.arguments, shapes, strict=True)), *result)
        examined = self._examined[key]
        examined.launches += 1
        if self._launches.checks:
            examined.check.warn_of_harmless_writes()
            examined.check.require_no_race()

    def _examine(self, graph: Graph, arguments: LaunchArguments, compiled: Compiled) -> _Result:
        if not self._timed and (known := recall(graph, arguments)):
            return None, known
        result = compiled().apply(graph, partial(_examine, arguments, self._timed))
        remember(graph, arguments, result[1])
        return result


def _examine(arguments: LaunchArguments, timed: bool, program: CompiledProgram) -> _Result:
    launch = program.stitch(arguments)
    check = program.check(arguments, launch)
    if not timed or launch.overflowed:
        return None, check
    return profile_launch(program, arguments, launch, check), check
