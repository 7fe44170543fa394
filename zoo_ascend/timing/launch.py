"""Where a launch's time goes: by source line, along its critical path, and to which limit."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from zoo_ascend.stitching import Stitch, Task
from zoo_ascend.timing.schedule import EDGE_CYCLES, Span
from zoo_ascend.timing.stitches import BARRIER_CYCLES, LAUNCH_CYCLES, StitchTime
from zoo_ascend.timing.tasks import PIPE_NAMES, Step, TaskCost
from zoo_core.ops import chip

PathKind = Literal["launch", "control", "barrier", "queue", "cube", "vector"]
CORES = {"cube": chip.CUBE_CORES, "vector": chip.VECTOR_CORES}
_MEMORY_BOUND = 0.7  # the share of a stitch for which the memory system must be busy


@dataclass(frozen=True)
class Line:
    """The work of one line of a kernel's source, summed over all cores."""

    source: str
    busy_cycles: dict[str, int]  # by pipe
    bytes: int  # to and from global memory


@dataclass(frozen=True)
class PathPart:
    """All the time of one kind, and for one source line, on the critical path."""

    kind: PathKind
    source: str
    cycles: int


@dataclass(frozen=True)
class TimedLaunch:
    stitches: Sequence[Stitch]
    times: Sequence[StitchTime]
    costs: Mapping[int, TaskCost]
    source: str  # of the kernel, for ops that have no line of their own

    @property
    def cycles(self) -> int:
        return self.times[-1].end if self.times else LAUNCH_CYCLES

    def source_of(self, task: Task) -> str:
        return self.costs[task.leaf].source or self.source

    @cached_property
    def tasks(self) -> list[tuple[Task, Span]]:
        """Each that runs on a core, on the launch's clock."""
        return [
            (stitch[name], Span(core, time.start + start, time.start + end))
            for stitch, time in zip(self.stitches, self.times, strict=True)
            for name, (core, start, end) in time.schedule.spans.items()
        ]

    def steps(self) -> Iterator[tuple[str, str, Step, int]]:
        """Each tile op's source line, kind of core and cost, and how many times it runs."""
        for (leaf, kind), count in Counter((t.leaf, t.kind) for t, _ in self.tasks).items():
            for source, steps in self.costs[leaf].steps.items():
                yield from ((source or self.source, kind, step, count) for step in steps)

    def lines(self) -> list[Line]:
        """The busiest first."""
        busy: dict[str, dict[str, float]] = defaultdict(
            lambda: dict.fromkeys(PIPE_NAMES.values(), 0)
        )
        moved: Counter[str] = Counter()
        for source, _, step, count in self.steps():
            busy[source][PIPE_NAMES[step.pipe]] += count * step.cycles
            moved[source] += count * step.move.bytes if step.move else 0
        lines = [
            Line(source, {pipe: round(cycles) for pipe, cycles in pipes.items()}, moved[source])
            for source, pipes in busy.items()
        ]
        return sorted(lines, key=lambda line: -sum(line.busy_cycles.values()))

    def critical_path(self) -> list[PathPart]:
        """The parts add up to the launch's cycles, and are in the order that each first occurs."""
        parts: Counter[tuple[PathKind, str]] = Counter({("launch", self.source): LAUNCH_CYCLES})
        for number, (stitch, time) in enumerate(zip(self.stitches, self.times, strict=True)):
            path, clock = time.schedule.critical_path, 0
            source = self.source_of(stitch[path[0]]) if path else self.source
            parts["barrier", source] += BARRIER_CYCLES if number else 0
            parts["control", source] += time.control_cycles
            for name in path:
                span, source = time.schedule.spans[name], self.source_of(stitch[name])
                parts["queue", source] += span.start - clock
                parts["cube" if span.on_cube else "vector", source] += span.end - span.start
                clock = span.end
            parts["queue", source] += time.schedule.cycles - clock
        return [PathPart(*key, cycles) for key, cycles in parts.items() if cycles]

    def utilisation(self, kind: str) -> float:
        """The share of the launch for which the average core of a kind has a task."""
        busy = sum(span.end - span.start for task, span in self.tasks if task.kind == kind)
        return round(busy / CORES[kind] / self.cycles, 4)

    def limit_of(self, stitch: Stitch, time: StitchTime) -> str:
        if time.memory_cycles > _MEMORY_BOUND * time.schedule.cycles:
            return "memory"
        shares = dict.fromkeys(CORES, 0.0)
        for task in (task for task in stitch.values() if task.kind in CORES):
            shares[task.kind] += self.costs[task.leaf].cycles / CORES[task.kind]
        shares["edges"] = time.edges * EDGE_CYCLES / chip.SCHEDULERS
        shares["latency"] = time.schedule.cycles / 2  # if nothing takes this share, cores idle
        return max(shares, key=shares.__getitem__)

    def bound(self) -> str:
        """What takes the most time: fixed costs, the control CPU, or a limit of the stitches."""
        parts = Counter(launch=LAUNCH_CYCLES + BARRIER_CYCLES * max(len(self.times) - 1, 0))
        for stitch, time in zip(self.stitches, self.times, strict=True):
            parts["control"] += time.control_cycles
            parts[self.limit_of(stitch, time)] += time.schedule.cycles
        return parts.most_common(1)[0][0]
