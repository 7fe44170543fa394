"""The cycles of a launch. The control CPU builds each stitch while the cores run the one before."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from zoo_ascend.stitching import Stitch
from zoo_ascend.timing.schedule import Demand, Schedule, schedule
from zoo_ascend.timing.tasks import TaskCost
from zoo_core.ops import chip

LAUNCH_CYCLES = 41 * chip.CYCLES_PER_MICROSECOND  # fitted, to `calibration.fitted_kernels`
BARRIER_CYCLES = 10_000  # `stitchLatency` in PyPTO's cost model
# PyPTO's performance guide: 1,590 µs from end to end, less 1,230 on the cores, over 256 bodies.
BODY_CYCLES = round(1.4 * chip.CYCLES_PER_MICROSECOND)
HOST_MICROSECONDS_PER_LAUNCH = (165, 210)

_Work = tuple[int, tuple[str, ...]]  # a leaf, and its operands' names


@dataclass(frozen=True)
class StitchTime:
    start: int  # on the launch's clock
    control_cycles: int  # for which the cores waited for the control CPU to build it
    schedule: Schedule
    memory_cycles: int  # for which the memory system is busy
    bytes: int  # to and from global memory, with ragged tiles counted whole
    edges: int

    @property
    def end(self) -> int:
        return self.start + self.schedule.cycles


def time_stitches(
    stitches: Sequence[Stitch],
    bodies: Sequence[int],
    costs: Mapping[int, TaskCost],
    first_touches: Mapping[str, int],
) -> list[StitchTime]:
    """`bodies` has how many loop bodies each stitch holds, and `first_touches` the bytes of each
    tensor that the L2 cache cannot supply.
    """
    works = [
        {name: (task.leaf, task.operands) for name, task in stitch.items() if task.kind != "hub"}
        for stitch in stitches
    ]
    demands = _demands(Counter(w for own in works for w in own.values()), costs, first_touches)
    times: list[StitchTime] = []
    built = LAUNCH_CYCLES
    for stitch, count, own in zip(stitches, bodies, works, strict=True):
        built += count * BODY_CYCLES
        idle = times[-1].end + BARRIER_CYCLES if times else LAUNCH_CYCLES
        time = StitchTime(
            start=max(idle, built),
            control_cycles=max(built - idle, 0),
            schedule=schedule(stitch, {name: demands[work] for name, work in own.items()}),
            memory_cycles=math.ceil(sum(demands[work].memory for work in own.values())),
            bytes=sum(costs[leaf].moved.total() for leaf, _ in own.values()),
            edges=sum(len(task.successors) for task in stitch.values()),
        )
        times.append(time)
    return times


def _demands(
    runs: Counter[_Work], costs: Mapping[int, TaskCost], first_touches: Mapping[str, int]
) -> dict[_Work, Demand]:
    moved = {work: _by_tensor(costs[work[0]], work[1]) for work in runs}
    total: Counter[str] = Counter()
    for work, count in runs.items():
        total.update({name: count * size for name, size in moved[work].items()})
    shares = _cold_shares(first_touches, total)
    demands = {}
    for work, own in moved.items():
        cost, cold = costs[work[0]], sum(size * shares[name] for name, size in own.items())
        cycles = cold / chip.MEMORY_BYTES_PER_CYCLE + (own.total() - cold) / chip.L2_BYTES_PER_CYCLE
        demands[work] = Demand(cost.cycles, cycles + cost.burst_cycles)
    return demands


def _by_tensor(cost: TaskCost, operands: Sequence[str]) -> Counter[str]:
    moved: Counter[str] = Counter()
    for port, size in cost.moved.items():
        moved["" if port is None else operands[port]] += size
    return moved


def _cold_shares(first_touches: Mapping[str, int], total: Counter[str]) -> dict[str, float]:
    """The share of each tensor's traffic that misses the L2 cache, which is the same for every
    task. Locals and reshaped arguments lose their names, so theirs go with all other bytes.
    """
    named = {name: min(first_touches.get(name, 0), total[name]) if name else 0 for name in total}
    left, others = (sum(sizes.values()) - sum(named.values()) for sizes in (first_touches, total))
    share = min(left / others, 1) if others > 0 else 0
    return {
        name: (cold + share * (total[name] - cold)) / max(total[name], 1)
        for name, cold in named.items()
    }
