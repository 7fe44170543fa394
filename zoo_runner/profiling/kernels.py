"""One launch's simulated cycles beside its floor. docs/performance.md defines both."""

import math
from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.graph.buffers import enforce_buffers, single_buffered_tiles
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_children
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_ascend.lowering import CompiledProgram, Toolchain, compile_job
from zoo_ascend.races.findings import LaunchCheck, Race
from zoo_ascend.races.launches import remember
from zoo_ascend.stitching import StitchedLaunch, as_dot
from zoo_ascend.timing import cost_model
from zoo_ascend.timing.advice import advice, traffic_warnings
from zoo_ascend.timing.launch import Line, PathPart, TimedLaunch
from zoo_ascend.timing.schedule import Span
from zoo_ascend.timing.stitches import time_stitches
from zoo_ascend.timing.tasks import TaskCost, time_task
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.ops import chip
from zoo_runner.execution.fusion import parts_of
from zoo_runner.profiling.floor import least_work

_FOR_PLOTS = ("swimlane", "task_sources", "task_graph")


@dataclass(frozen=True, kw_only=True)
class KernelProfile:
    """One launch on a 910B, simulated. docs/performance.md describes each field."""

    name: str
    source: str
    ops: list[str]  # the kernels that a fused launch stands for
    estimate_cycles: int
    floor_cycles: int
    bound: str
    model_cycles: int
    memory_cycles: int
    control_cycles: int
    bytes: int
    needed_bytes: int
    cube_utilisation: float
    vector_utilisation: float
    stitches: int
    bodies: int
    tasks: int
    edges: int
    lines: list[Line]
    critical_path: list[PathPart]
    advice: list[str]
    warnings: list[str]
    workspace_bytes: int
    races: list[Race]  # a launch that has any would need more barriers, and so more time
    pypto_cycles: int | None = None
    measured_microseconds: float | None = None
    swimlane: list[Span] = field(repr=False)
    task_sources: list[str] = field(repr=False)  # the busiest line of each task in the swimlane
    task_graph: str = field(repr=False)  # for Graphviz

    @property
    def microseconds(self) -> float:
        return self.estimate_cycles / chip.CYCLES_PER_MICROSECOND

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in _FOR_PLOTS}
        records = ("lines", "critical_path", "races")
        return fields | {name: [asdict(record) for record in fields[name]] for name in records}


def profile_kernel(name: str, call: Call, *, second_opinion: bool = False) -> KernelProfile:
    return profile_calls([(name, call)], second_opinion=second_opinion)[0]


def profile_calls(
    launches: Sequence[tuple[str, Call]], *, second_opinion: bool = False
) -> list[KernelProfile]:
    """A profile for each launch. `second_opinion` also runs PyPTO's cost model."""
    profiles = []
    with closing(try_profiles(launches, second_opinion)) as outcomes:
        for outcome in outcomes:
            if isinstance(outcome, ZooError):
                raise outcome
            profiles.append(outcome)
    return profiles


def try_profiles(
    launches: Sequence[tuple[str, Call]], second_opinion: bool = False
) -> Generator[KernelProfile | ZooError, None, None]:
    """Each launch's profile, or why it does not compile.

    Each specialisation is compiled once, on whichever core is free.
    """
    Toolchain.build("profiling")
    trace_ahead(call for _, call in launches)
    keys = []
    groups: dict[object, dict[object, _Run]] = defaultdict(dict)
    for _, call in launches:
        arguments = LaunchArguments.of_call(call)
        keys.append(key := (call.kernel, call.specialisation, arguments.digest))
        groups[key[:2]].setdefault(key, _Run(call, arguments))
    jobs = []
    for group in groups.values():
        runs = list(group.values())
        enforce_buffers(trace(runs[0].call))
        jobs.append(compile_job(runs[0].call, partial(_profile_runs, runs, second_opinion)))
    found: dict[object, KernelProfile | ZooError] = {}
    waiting = enumerate(groups.values(), 1)
    with closing(run_in_children(jobs)) as outcomes:
        for key, (name, call) in zip(keys, launches, strict=True):
            if key not in found:  # so it is the first launch of the next group
                number, group = next(waiting)
                progress.status(f"Timing kernel {call.signature.name}: {number} of {len(jobs)}")
                found |= _remembered(group, next(outcomes))
            if not isinstance(outcome := found[key], ZooError):
                outcome = replace(outcome, name=name, ops=[own for own, _ in parts_of(name, call)])
            yield outcome


def _remembered(
    group: "dict[object, _Run]", results: list[tuple[KernelProfile, LaunchCheck]] | ZooError
) -> dict[object, KernelProfile | ZooError]:
    """The race check can use what a profile's compile has found."""
    if isinstance(results, ZooError):
        return dict.fromkeys(group, results)
    for run, (_, check) in zip(group.values(), results, strict=True):
        remember(trace(run.call), run.arguments, check)
    return {key: profile for key, (profile, _) in zip(group, results, strict=True)}


class _Run(NamedTuple):
    call: Call
    arguments: LaunchArguments


def _profile_runs(
    runs: list[_Run], second_opinion: bool, program: CompiledProgram
) -> list[tuple[KernelProfile, LaunchCheck]]:
    if second_opinion:
        cost_model.disable_drawing(Path.cwd())
    results = []
    for _, arguments in runs:
        launch = program.stitch(arguments, simulate=second_opinion)
        check = program.check(arguments, launch)
        if launch.overflowed:
            check.require_no_race()
        profile = profile_launch(program, arguments, launch, check)
        if second_opinion and launch.stitches:
            profile = replace(profile, pypto_cycles=cost_model.simulated_cycles(program.output))
        results.append((profile, check))
    return results


def profile_launch(
    program: CompiledProgram, arguments: LaunchArguments, launch: StitchedLaunch, check: LaunchCheck
) -> KernelProfile:
    """In the child that compiled the program."""
    graph, stitches = program.graph, launch.stitches
    work = least_work(graph, arguments.tensors)
    bodies, costs = [len(logs) for logs in launch.body_logs], _costs(program)
    times = time_stitches(stitches, bodies, costs, work.first_touches)
    timed = TimedLaunch(stitches, times, costs, graph.source)
    floor = max(
        work.bytes / chip.MEMORY_BYTES_PER_CYCLE, work.multiply_adds / chip.MULTIPLY_ADDS_PER_CYCLE
    )
    return KernelProfile(
        name=graph.name,
        source=graph.source,
        ops=[],
        estimate_cycles=timed.cycles,
        floor_cycles=math.ceil(floor),
        bound=timed.bound(),
        model_cycles=sum(stitch.schedule.cycles for stitch in times),
        memory_cycles=sum(stitch.memory_cycles for stitch in times),
        control_cycles=sum(stitch.control_cycles for stitch in times),
        bytes=sum(stitch.bytes for stitch in times),
        needed_bytes=work.bytes,
        cube_utilisation=timed.utilisation("cube"),
        vector_utilisation=timed.utilisation("vector"),
        stitches=len(times),
        bodies=sum(bodies),
        tasks=len(timed.tasks),
        edges=sum(stitch.edges for stitch in times),
        lines=timed.lines(),
        critical_path=timed.critical_path(),
        advice=advice(timed, work.bytes),
        warnings=[*single_buffered_tiles(graph), *traffic_warnings(timed, work.bytes)],
        workspace_bytes=check.workspace_bytes,
        races=check.races,
        swimlane=[span for _, span in timed.tasks],
        task_sources=[timed.source_of(task) for task, _ in timed.tasks],
        task_graph=as_dot(stitches),
    )


@cache
def _costs(program: CompiledProgram) -> dict[int, TaskCost]:
    return {name: time_task(leaf) for name, leaf in program.lowered.leaves.items()}
