"""The cycles of a launch: each stitch's tasks on the cores, or its bytes through memory."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zoo_ascend.stitching import Stitch
from zoo_ascend.timing.tasks import TaskCost
from zoo_core.ops import chip

DISPATCH_CYCLES, COMPLETION_CYCLES, EDGE_CYCLES = 200, 240, 390
STITCH_CYCLES = 18 * chip.CYCLES_PER_MICROSECOND
LAUNCH_CYCLES = 30 * chip.CYCLES_PER_MICROSECOND
HOST_MICROSECONDS_PER_LAUNCH = (165, 210)

_READY, _ENDED, _FREED = range(3)


class Span(NamedTuple):
    """A task's stay on a core. The cube cores are numbered first."""

    core: int
    start: int
    end: int

    @property
    def on_cube(self) -> bool:
        return self.core < chip.CUBE_CORES


@dataclass(frozen=True)
class StitchTime:
    schedule_cycles: int
    memory_cycles: int
    bytes: int  # to and from global memory, with ragged tiles counted whole
    edges: int
    spans: list[Span]

    @property
    def cycles(self) -> int:
        return max(self.schedule_cycles + STITCH_CYCLES, self.memory_cycles)


def time_stitches(
    stitches: Sequence[Stitch], costs: Mapping[int, TaskCost], first_touches: Mapping[str, int]
) -> list[StitchTime]:
    """`first_touches` has the bytes of each tensor that the L2 cache cannot supply."""
    traffic = [_traffic(stitch, costs) for stitch in stitches]
    times = []
    for stitch, moved, cold in zip(stitches, traffic, _shared(first_touches, traffic), strict=True):
        warm = max(moved.total() - cold, 0)
        memory = cold / chip.MEMORY_BYTES_PER_CYCLE + warm / chip.L2_BYTES_PER_CYCLE
        edges = sum(len(task.successors) for task in stitch.values())
        end, spans = schedule(stitch, costs)
        times.append(StitchTime(end, math.ceil(memory), moved.total(), edges, spans))
    return times


def _traffic(stitch: Stitch, costs: Mapping[int, TaskCost]) -> Counter[str]:
    moved: Counter[str] = Counter()
    runs = Counter((task.leaf, task.operands) for task in stitch.values() if task.kind != "hub")
    for (leaf, operands), count in runs.items():
        for port, size in costs[leaf].moved.items():
            moved["" if port is None else operands[port]] += count * size
    return moved


def _shared(first_touches: Mapping[str, int], traffic: Sequence[Counter[str]]) -> list[float]:
    """The task graph has no addresses, so stitches share a tensor's first touches by how much of
    it they move. Locals and reshaped arguments lose their names: theirs go with all other bytes.
    """
    total = sum(traffic, Counter())
    shares = {name: min(first_touches.get(name, 0) / total[name], 1) for name in total if name}
    named = [sum(size * shares.get(name, 0) for name, size in moved.items()) for moved in traffic]
    left, others = sum(first_touches.values()) - sum(named), total.total() - sum(named)
    share = min(left / others, 1) if others > 0 else 0
    return [
        cold + share * (moved.total() - cold) for cold, moved in zip(named, traffic, strict=True)
    ]


def schedule(stitch: Stitch, costs: Mapping[int, TaskCost]) -> tuple[int, list[Span]]:
    """Each ready task takes the next free core of its kind. Every dispatch, completion and
    dependency edge occupies whichever scheduler is free first.
    """
    waiting_for = Counter(other for task in stitch.values() for other in task.successors)
    ready_at: Counter[int] = Counter()
    ready: dict[str, deque[int]] = {"cube": deque(), "vector": deque()}
    cores = {
        "cube": deque(range(chip.CUBE_CORES)),
        "vector": deque(range(chip.CUBE_CORES, chip.CUBE_CORES + chip.VECTOR_CORES)),
    }
    schedulers = [0] * chip.SCHEDULERS
    order = itertools.count()
    events = [(0, next(order), _READY, name, 0) for name in stitch if not waiting_for[name]]
    spans = []

    def occupy_a_scheduler(now: int, cycles: int) -> int:
        """Returns when it starts."""
        start = max(now, schedulers[0])
        heapq.heapreplace(schedulers, start + cycles)
        return start

    while events:
        now, _, event, name, core = heapq.heappop(events)
        task = stitch[name]
        if event == _ENDED or task.kind == "hub":
            noting = COMPLETION_CYCLES if event == _ENDED else 0
            clock = occupy_a_scheduler(now, noting + EDGE_CYCLES * len(task.successors)) + noting
            if event == _ENDED:
                heapq.heappush(events, (clock, next(order), _FREED, name, core))
            for other in task.successors:
                clock += EDGE_CYCLES
                ready_at[other] = max(ready_at[other], clock)
                waiting_for[other] -= 1
                if not waiting_for[other]:
                    heapq.heappush(events, (ready_at[other], next(order), _READY, other, 0))
            continue
        if event == _READY:
            ready[task.kind].append(name)
        else:
            cores[task.kind].append(core)
        if ready[task.kind] and cores[task.kind]:
            name, core = ready[task.kind].popleft(), cores[task.kind].popleft()
            start = occupy_a_scheduler(now, DISPATCH_CYCLES) + DISPATCH_CYCLES
            spans.append(Span(core, start, start + costs[stitch[name].leaf].cycles))
            heapq.heappush(events, (spans[-1].end, next(order), _ENDED, name, core))
    return max(schedulers), spans
