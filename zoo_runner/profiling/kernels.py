"""One launch's simulated cycles beside its floor. docs/performance.md defines both."""

import hashlib
import json
import math
import os
import signal
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from zoo_ascend.graph.buffers import enforce_buffers, single_buffered_tiles
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child, run_in_children
from zoo_ascend.graph.recording import record, trace, trace_ahead
from zoo_ascend.headers import precompiled_header, use_header
from zoo_ascend.leaves import Lowered, read_lowered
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
from zoo_ascend.timing.topology import as_dot, run_control_flow, without_data
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.ops import chip
from zoo_runner.execution.fusion import parts_of
from zoo_runner.profiling.floor import least_work
from zoo_runner.profiling.outputs import file_name

_STALL_SECONDS = 20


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
    pypto_cycles: int | None = None
    measured_microseconds: float | None = None
    swimlane: list[Span] = field(repr=False)

    @property
    def microseconds(self) -> float:
        return self.estimate_cycles / chip.CYCLES_PER_MICROSECOND

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "swimlane"}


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
    header = precompiled_header("profiling")
    trace_ahead(call for _, call in launches)
    keys = []
    stems: dict[object, Path] = {}
    groups: dict[object, dict[object, Call]] = defaultdict(dict)
    for name, call in launches:
        call = without_data(call)
        keys.append(key := (call.kernel, call.specialisation, *map(_identity, call.tensors)))
        groups[key[:2]][key] = call
        if trace_to and key not in stems:
            stems[key] = trace_to.absolute() / file_name(len(stems) + 1, name)
    jobs = []
    for group in groups.values():
        runs = [(call, stems.get(key)) for key, call in group.items()]
        enforce_buffers(graph := trace(runs[0][0]))
        job = partial(_profile_runs, runs, second_opinion, header)
        jobs.append((job, f"timing kernel {graph.name}"))
    found: dict[object, KernelProfile] = {}
    with closing(run_in_children(jobs)) as outcomes:
        for number, (group, (_, doing)) in enumerate(zip(groups.values(), jobs, strict=True), 1):
            progress.status(f"{doing[0].upper()}{doing[1:]}: {number} of {len(jobs)}")
            if isinstance(profiles := next(outcomes), ZooError):
                raise profiles
            found.update(zip(group, profiles, strict=True))
    return [
        replace(found[key], name=name, ops=[own for own, _ in parts_of(name, call)])
        for key, (name, call) in zip(keys, launches, strict=True)
    ]


def _identity(tensor: Any) -> object:
    return tensor.shape, tensor.is_meta or hashlib.sha256(tensor.numpy()).digest()


def _profile_runs(
    runs: list[tuple[Call, Path | None]], second_opinion: bool, header: Path | None, folder: Path
) -> list[KernelProfile]:
    """In a child: compile one specialisation, and time each of its calls."""
    use_header(header, folder)
    cost_model.disable_drawing(folder)
    output = record(runs[0][0], "program")
    lowered = read_lowered(output)
    costs = {name: time_task(leaf) for name, leaf in lowered.leaves.items()}
    timed = partial(_profile_run, output, lowered, costs, second_opinion)
    os.environ["ZOO_CACHE_DIR"] = str(folder)
    doing = f"timing kernel {runs[0][0].signature.name}"

    def timed_in_a_copy(call: Call, stem: Path | None) -> KernelProfile:
        """PyPTO runs a compiled program only once. On a busy machine its scheduler threads
        now and then spin for ever, so a first try that stalls is given up early.
        """
        if not second_opinion:
            with suppress(ZooError):
                return run_in_child(partial(timed, call, stem, _STALL_SECONDS), doing)
        return run_in_child(partial(timed, call, stem, 0), doing)

    return [timed_in_a_copy(*run) for run in runs]


def _profile_run(
    output: Path,
    lowered: Lowered,
    costs: dict[int, TaskCost],
    second_opinion: bool,
    call: Call,
    stem: Path | None,
    most_seconds: int,
    _: Path,
) -> KernelProfile:
    graph = trace(call)
    work = least_work(graph, call.tensors)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(most_seconds)  # it ends this process, even while PyPTO holds the GIL
    stitches = run_control_flow(call, output, lowered, then_simulate=second_opinion)
    signal.alarm(0)
    times = time_stitches(stitches, costs, work.first_touches)
    estimate = LAUNCH_CYCLES + sum(stitch.cycles for stitch in times)
    floor = max(
        work.bytes / chip.MEMORY_BYTES_PER_CYCLE, work.multiply_adds / chip.MULTIPLY_ADDS_PER_CYCLE
    )
    swimlane = _swimlane(times)
    if stem:
        Path(f"{stem}.dot").write_text(as_dot(stitches))
        Path(f"{stem}.perfetto.json").write_text(_as_perfetto(graph.name, swimlane))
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
        pypto_cycles=cost_model.simulated_cycles(output) if second_opinion and times else None,
        swimlane=swimlane,
    )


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
