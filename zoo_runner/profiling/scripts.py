"""The races and the simulated time of each kernel that a script launches on the stand-in card."""

from dataclasses import dataclass, field
from functools import partial

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.compiled_copy import Compiled
from zoo_ascend.graph.ir import Graph
from zoo_ascend.lowering import CompiledProgram
from zoo_ascend.races.findings import LaunchCheck
from zoo_ascend.races.launches import recall, remember
from zoo_core.errors import ZooError
from zoo_runner.profiling.kernels import KernelProfile, profile_launch

_Result = tuple[KernelProfile | None, LaunchCheck]


@dataclass
class ScriptKernel:
    """All the kernels of one source, since a factory makes many."""

    name: str
    source: str
    checks: list[LaunchCheck] = field(default_factory=list)  # one for each distinct launch
    profiles: list[KernelProfile] = field(default_factory=list)  # one for each launch
    errors: list[str] = field(default_factory=list)  # why it could not be compiled

    @property
    def microseconds(self) -> float:
        return sum(profile.microseconds for profile in self.profiles)

    @property
    def longest(self) -> KernelProfile:
        return max(self.profiles, key=lambda profile: profile.estimate_cycles)


class ScriptLaunches:
    def __init__(self, *, refuses_races: bool, timed: bool) -> None:
        self._refuses_races, self._timed = refuses_races, timed
        self._kernels: dict[tuple[str, str], ScriptKernel] = {}
        self._results: dict[tuple[Graph, str], _Result] = {}
        self._uncompilable: set[Graph] = set()

    @property
    def kernels(self) -> list[ScriptKernel]:
        """The longest first."""
        return sorted(self._kernels.values(), key=lambda kernel: -kernel.microseconds)

    def launching(self, graph: Graph, arguments: LaunchArguments, compiled: Compiled) -> None:
        name = graph.name, graph.source
        kernel = self._kernels.setdefault(name, ScriptKernel(*name))
        if graph in self._uncompilable:
            return
        if (key := (graph, arguments.digest)) not in self._results:
            try:
                self._results[key] = self._examine(graph, arguments, compiled)
            except ZooError as error:
                self._uncompilable.add(graph)
                kernel.errors.append(str(error))
                return
            kernel.checks.append(self._results[key][1])
        profile, check = self._results[key]
        kernel.profiles += [profile] if profile else []
        if self._refuses_races:
            check.warn_of_harmless_writes()
            check.require_no_race()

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
