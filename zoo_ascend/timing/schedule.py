"""One stitch's tasks on the cores, which share the schedulers and the memory system."""

import heapq
import itertools
import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from zoo_ascend.stitching import Stitch
from zoo_core.ops import chip

DISPATCH_CYCLES, COMPLETION_CYCLES, EDGE_CYCLES = 200, 240, 390

_READY, _STARTED, _ENDED, _FREED = range(4)


class Demand(NamedTuple):
    """The cycles that a task would take of its core, and of the memory system, if it were alone."""

    core: int
    memory: float


class Span(NamedTuple):
    """A task's stay on a core. The cube cores are numbered first."""

    core: int
    start: int
    end: int

    @property
    def on_cube(self) -> bool:
        return self.core < chip.CUBE_CORES


@dataclass(frozen=True)
class Schedule:
    cycles: int
    spans: dict[int, Span]  # by task
    critical_path: list[int]
    """The task that ends last, after each task that the next one waited for longest."""


class _SharedMemory:
    """Serves the running tasks in equal shares. Time for which it is idle is lost."""

    def __init__(self) -> None:
        self._clock = self._served = 0.0  # `_served` is what one task has had, since the start
        self._tasks: list[tuple[float, int]] = []

    @property
    def next_end(self) -> float:
        if not self._tasks:
            return math.inf
        return self._clock + (self._tasks[0][0] - self._served) * len(self._tasks)

    def add(self, now: int, task: int, cycles: float) -> None:
        if self._tasks:
            self._served += (now - self._clock) / len(self._tasks)
        self._clock = now
        heapq.heappush(self._tasks, (self._served + cycles, task))

    def finish(self) -> tuple[int, int]:
        """When the next task has had all its bytes, and which it is."""
        self._clock = self.next_end
        self._served, task = heapq.heappop(self._tasks)
        return math.ceil(round(self._clock, 3)), task


def schedule(stitch: Stitch, demands: Mapping[int, Demand]) -> Schedule:
    """Each ready task takes the next free core of its kind, until both the core and the memory
    system have done its work. Every dispatch, completion and dependency edge occupies whichever
    scheduler is free first.
    """
    waiting_for = Counter(other for task in stitch.values() for other in task.successors)
    ready_at: Counter[int] = Counter()
    last_awaited: dict[int, int] = {}
    ready: dict[str, deque[int]] = {"cube": deque(), "vector": deque()}
    cores = {
        "cube": deque(range(chip.CUBE_CORES)),
        "vector": deque(range(chip.CUBE_CORES, chip.CUBE_CORES + chip.VECTOR_CORES)),
    }
    schedulers, memory = [0] * chip.SCHEDULERS, _SharedMemory()
    order = itertools.count()
    events = [(0, next(order), _READY, name) for name in stitch if not waiting_for[name]]
    spans: dict[int, Span] = {}

    def at(time: int, event: int, name: int) -> None:
        heapq.heappush(events, (time, next(order), event, name))

    def occupy_a_scheduler(now: int, cycles: int) -> int:
        """Returns when it starts."""
        start = max(now, schedulers[0])
        heapq.heapreplace(schedulers, start + cycles)
        return start

    def release_successors(now: int, name: int, noting: int) -> int:
        """Returns when a scheduler has noted the task's end."""
        successors = stitch[name].successors
        noted = occupy_a_scheduler(now, noting + EDGE_CYCLES * len(successors)) + noting
        for number, other in enumerate(successors, 1):
            if (clock := noted + number * EDGE_CYCLES) > ready_at[other]:
                ready_at[other], last_awaited[other] = clock, name
            waiting_for[other] -= 1
            if not waiting_for[other]:
                at(ready_at[other], _READY, other)
        return noted

    while events or memory.next_end < math.inf:
        if not events or memory.next_end <= events[0][0]:
            served, name = memory.finish()
            spans[name] = spans[name]._replace(end=max(spans[name].end, served))
            at(spans[name].end, _ENDED, name)
            continue
        now, _, event, name = heapq.heappop(events)
        kind = stitch[name].kind
        if kind == "hub":
            release_successors(now, name, 0)
        elif event == _STARTED:
            memory.add(now, name, demands[name].memory)
        elif event == _ENDED:
            at(release_successors(now, name, COMPLETION_CYCLES), _FREED, name)
        else:
            if event == _READY:
                ready[kind].append(name)
            else:
                cores[kind].append(spans[name].core)
            if ready[kind] and cores[kind]:
                name = ready[kind].popleft()
                start = occupy_a_scheduler(now, DISPATCH_CYCLES) + DISPATCH_CYCLES
                spans[name] = Span(cores[kind].popleft(), start, start + demands[name].core)
                at(start, _STARTED, name)
    path = [max(spans, key=lambda name: spans[name].end)] if spans else []
    while path and path[-1] in last_awaited:
        path.append(last_awaited[path[-1]])
    return Schedule(max(schedulers), spans, [name for name in reversed(path) if name in spans])
