"""One launch's simulated cycles beside its floor. docs/performance.md defines both."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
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
from zoo_ascend.timing.stitches import (
    EDGE_CYCLES,
    LAUNCH_CYCLES,
    STITCH_CYCLES,
    Span,
    StitchTime,
    time_stitches,
)
from zoo_ascend.timing.tasks import TaskCost, time_task
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.ops import chip
from zoo_runner.execution.fusion import parts_of
from zoo_runner.profiling.floor import least_work
from zoo_runner.profiling.outputs import file_name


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
    bytes: int
    cube_utilisation: float
    vector_utilisation: float
    stitches: int
    tasks: int
    edges: int
    warnings: list[str]
    workspace_bytes: int
    races: list[Race]  # a launch that has any would need more barriers, and so more time
    pypto_cycles: int | None = None
    measured_microseconds: float | None = None
    swimlane: list[Span] = field(repr=False)

    @property
    def microseconds(self) -> float:
        return self.estimate_cycles / chip.CYCLES_PER_MICROSECOND

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "swimlane"}
        return fields | {"races": [asdict(race) for race in self.races]}


def profile_kernel(name: str, call: Call, *, second_opinion: bool = False) -> KernelProfile:
    return profile_calls([(name, call)], second_opinion=second_opinion)[0]


def profile_calls(
    launches: Sequence[tuple[str, Call]],
    *,
    second_opinion: bool = False,
    trace_to: Path | None = None,
) -> list[KernelProfile]:
    """A profile for each launch. Each specialisation is compiled once, on whichever core is free.

    `second_opinion` also runs PyPTO's cost model. `trace_to` is a folder for each distinct
    launch's Perfetto trace and task graph.
    """
    Toolchain.build("profiling")
    trace_ahead(call for _, call in launches)
    keys = []
    groups: dict[object, dict[object, _Run]] = defaultdict(dict)
    for name, call in launches:
        arguments = LaunchArguments.of_call(call)
        keys.append(key := (call.kernel, call.specialisation, arguments.digest))
        if key not in groups[key[:2]]:
            stem = trace_to and trace_to.absolute() / file_name(len({*keys}), name)
            groups[key[:2]][key] = _Run(call, arguments, stem)
    jobs = []
    for group in groups.values():
        runs = list(group.values())
        enforce_buffers(trace(runs[0].call))
        jobs.append(compile_job(runs[0].call, partial(_profile_runs, runs, second_opinion)))
    found: dict[object, KernelProfile] = {}
    with closing(run_in_children(jobs)) as outcomes:
        for number, group in enumerate(groups.values(), 1):
            kernel = next(iter(group.values())).call.signature.name
            progress.status(f"Timing kernel {kernel}: {number} of {len(jobs)}")
            if isinstance(results := next(outcomes), ZooError):
                raise results
            for (own, run), (profile, check) in zip(group.items(), results, strict=True):
                found[own] = profile
                remember(trace(run.call), run.arguments, check)
    return [
        replace(found[key], name=name, ops=[own for own, _ in parts_of(name, call)])
        for key, (name, call) in zip(keys, launches, strict=True)
    ]


class _Run(NamedTuple):
    call: Call
    arguments: LaunchArguments
    stem: Path | None  # of its trace's files


def _profile_runs(
    runs: list[_Run], second_opinion: bool, program: CompiledProgram
) -> list[tuple[KernelProfile, LaunchCheck]]:
    if second_opinion:
        cost_model.disable_drawing(Path.cwd())
    results = []
    for _, arguments, stem in runs:
        launch = program.stitch(arguments, simulate=second_opinion)
        check = program.check(arguments, launch)
        if launch.overflowed:
            check.require_no_race()
        profile = profile_launch(program, arguments, launch, check)
        if second_opinion and launch.stitches:
            profile = replace(profile, pypto_cycles=cost_model.simulated_cycles(program.output))
        if stem:
            Path(f"{stem}.dot").write_text(as_dot(launch.stitches))
            Path(f"{stem}.perfetto.json").write_text(_as_perfetto(profile.name, profile.swimlane))
        results.append((profile, check))
    return results


def profile_launch(
    program: CompiledProgram, arguments: LaunchArguments, launch: StitchedLaunch, check: LaunchCheck
) -> KernelProfile:
    """In the child that compiled the program."""
    graph, stitches = program.graph, launch.stitches
    work = least_work(graph, arguments.tensors)
    times = time_stitches(stitches, _costs(program), work.first_touches)
    estimate = LAUNCH_CYCLES + sum(stitch.cycles for stitch in times)
    floor = max(
        work.bytes / chip.MEMORY_BYTES_PER_CYCLE, work.multiply_adds / chip.MULTIPLY_ADDS_PER_CYCLE
    )
    swimlane = _swimlane(times)
    return KernelProfile(
        name=graph.name,
        source=graph.source,
        ops=[],
        estimate_cycles=estimate,
        floor_cycles=math.ceil(floor),
        bound=_bound(times),
        model_cycles=sum(stitch.schedule_cycles for stitch in times),
        memory_cycles=sum(stitch.memory_cycles for stitch in times),
        bytes=sum(stitch.bytes for stitch in times),
        cube_utilisation=round(_busy(times, on_cube=True) / estimate, 4),
        vector_utilisation=round(_busy(times, on_cube=False) / estimate, 4),
        stitches=len(times),
        tasks=len(swimlane),
        edges=sum(stitch.edges for stitch in times),
        warnings=single_buffered_tiles(graph),
        workspace_bytes=check.workspace_bytes,
        races=check.races,
        swimlane=swimlane,
    )


@cache
def _costs(program: CompiledProgram) -> dict[int, TaskCost]:
    return {name: time_task(leaf) for name, leaf in program.lowered.leaves.items()}


def _busy(times: Sequence[StitchTime], *, on_cube: bool) -> float:
    """The cycles for which the average core of a kind has a task."""
    spans = (span for stitch in times for span in stitch.spans if span.on_cube == on_cube)
    cores = chip.CUBE_CORES if on_cube else chip.VECTOR_CORES
    return sum(span.end - span.start for span in spans) / cores


def _bound(times: Sequence[StitchTime]) -> str:
    """What takes the most time: fixed costs, memory, or something in the tasks' schedule."""
    scheduled = [stitch for stitch in times if stitch.cycles > stitch.memory_cycles]
    schedule = sum(stitch.schedule_cycles for stitch in scheduled)
    parts = {
        "launch": LAUNCH_CYCLES + STITCH_CYCLES * len(scheduled),
        "memory": sum(s.cycles for s in times) - sum(s.cycles for s in scheduled),
    }
    if schedule <= max(parts.values()):
        return max(parts, key=parts.__getitem__)
    shares = {
        "cube": _busy(scheduled, on_cube=True),
        "vector": _busy(scheduled, on_cube=False),
        "edges": sum(stitch.edges for stitch in scheduled) * EDGE_CYCLES / chip.SCHEDULERS,
        "latency": schedule / 4,  # if nothing takes this share, few tasks wait on each other
    }
    return max(shares, key=shares.__getitem__)


def _swimlane(times: Sequence[StitchTime]) -> list[Span]:
    """Every task on the launch's clock. Where memory is the limit, tasks are stretched to it."""
    spans, clock = [], LAUNCH_CYCLES
    for stitch in times:
        stretch = (stitch.cycles - STITCH_CYCLES) / max(stitch.schedule_cycles, 1)
        first = clock + STITCH_CYCLES
        spans += [
            Span(core, first + round(start * stretch), first + round(end * stretch))
            for core, start, end in stitch.spans
        ]
        clock += stitch.cycles
    return spans


def _as_perfetto(name: str, swimlane: Sequence[Span]) -> str:
    lanes = {span.core: "cube" if span.on_cube else "vector" for span in swimlane}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": core, "args": {"name": kind}}
        for core, kind in lanes.items()
    ]
    for core, start, end in swimlane:
        begins, lasts = (cycles / chip.CYCLES_PER_MICROSECOND for cycles in (start, end - start))
        events.append({"ph": "X", "name": name, "pid": 0, "tid": core, "ts": begins, "dur": lasts})
    return json.dumps({"traceEvents": events, "otherData": {"simulated": True}})
