"""What to try on a slow launch, each with the source line that it concerns."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from rich.filesize import decimal as size

from zoo_ascend.timing.launch import CORES, TimedLaunch
from zoo_ascend.timing.stitches import BARRIER_CYCLES, LAUNCH_CYCLES
from zoo_ascend.timing.tasks import LOAD_LATENCY
from zoo_core.ops import chip

_WORTH_SAYING = 0.1  # of the launch's time
_SHORT_TASK_CYCLES = 4 * LOAD_LATENCY
_EXCESS_TRAFFIC = 1.5  # times the bytes needed

_Hint = tuple[float, str, str]  # the cycles that it concerns, the line, and what to try


def advice(launch: TimedLaunch, needed_bytes: int) -> list[str]:
    """The weightiest first, and none that concerns under a tenth of the time."""
    found = [*_fixed_costs(launch), *_stitch_limits(launch), *_traffic(launch, needed_bytes)]
    hints = sorted(
        (hint for hint in found if hint[0] > _WORTH_SAYING * launch.cycles), reverse=True
    )
    return [f"{source}: {text}" for _, source, text in hints]


def traffic_warnings(launch: TimedLaunch, needed_bytes: int) -> list[str]:
    """Of spills, and of vector work that moves far more than the kernel's arguments hold."""
    spilled: Counter[str] = Counter()
    on_vector: Counter[str] = Counter()
    for source, kind, step, count in launch.steps():
        if step.move and step.port is None:
            spilled[source] += count * step.move.bytes
        if step.move and kind == "vector":
            on_vector[source] += count * step.move.bytes
    warnings = []
    if spilled:
        warnings.append(
            f"{_most(spilled)}: the live tiles do not fit the core's buffer, so the compiler "
            f"spills them to global memory, which moves {size(spilled.total())}. Use a smaller tile"
        )
    excess = on_vector.total() - needed_bytes
    if excess > needed_bytes and excess / chip.L2_BYTES_PER_CYCLE > _WORTH_SAYING * launch.cycles:
        warnings.append(
            f"{_most(on_vector)}: the vector cores move {size(on_vector.total())}, which is "
            f"{on_vector.total() / max(needed_bytes, 1):.1f} times the bytes that the kernel needs"
        )
    return warnings


def _fixed_costs(launch: TimedLaunch) -> Iterator[_Hint]:
    if launch.cycles < 2 * LAUNCH_CYCLES:
        text = f"the launch itself takes {_time(LAUNCH_CYCLES)}. Fuse this with other kernels."
        yield LAUNCH_CYCLES, launch.source, text
    waits: dict[str, Counter[str]] = defaultdict(Counter)
    for part in launch.critical_path():
        waits[part.kind][part.source] = part.cycles
    if cycles := waits["control"].total():
        text = (
            f"the cores wait {_time(cycles)} for the control CPU to stitch the loop bodies. "
            "Do more in each iteration, or give the loop an unroll_list."
        )
        yield cycles, _most(waits["control"]), text
    if cycles := waits["barrier"].total():
        text = (
            f"{cycles // BARRIER_CYCLES} barriers between stitches take {_time(cycles)}. Do more "
            "in each iteration, raise stitch_function_max_num to 128, or join loops."
        )
        yield cycles, _most(waits["barrier"]), text


def _stitch_limits(launch: TimedLaunch) -> Iterator[_Hint]:
    found: Counter[tuple[str, str]] = Counter()
    for stitch, time in zip(launch.stitches, launch.times, strict=True):
        spans, limit = time.schedule.spans, launch.limit_of(stitch, time)
        if not spans or limit == "memory":
            continue
        longest = stitch[
            max(time.schedule.critical_path, key=lambda n: spans[n].end - spans[n].start)
        ]
        kind = longest.kind
        own = [launch.costs[task.leaf].cycles for task in stitch.values() if task.kind == kind]
        if limit == "edges" or (len(own) > 2 * CORES[kind] and max(own) < _SHORT_TASK_CYCLES):
            setting = "vec_nbuffer_setting" if kind == "vector" else "cube_nbuffer_setting"
            text = f"the tasks are many and short. Use a larger tile, or join tiles with {setting}."
        elif limit == "latency":
            text = (
                f"most of the {CORES[kind]} {kind} cores stand idle. Make more tasks that do not "
                "wait for each other, with a smaller tile or more rows in each iteration."
            )
        else:
            continue
        found[launch.source_of(longest), text] += time.schedule.cycles
    yield from ((cycles, source, text) for (source, text), cycles in found.items())


def _traffic(launch: TimedLaunch, needed_bytes: int) -> Iterator[_Hint]:
    moved: Counter[tuple[str, str]] = Counter()
    bursts: dict[tuple[str, int], float] = defaultdict(float)
    for source, kind, step, count in launch.steps():
        if step.move:
            moved[source, kind] += count * step.move.bytes
            if step.move.burst_bytes < chip.L2_LINE_BYTES:
                bursts[source, step.move.burst_bytes] += count * step.move.burst_cycles
    if bursts:
        source, length = max(bursts, key=bursts.__getitem__)
        text = (
            f"it moves runs of {length} bytes, and memory serves {chip.L2_LINE_BYTES} at a time. "
            "Widen the tile's last axis, or reshape the tensor to longer rows."
        )
        yield sum(bursts.values()), source, text
    if moved.total() > _EXCESS_TRAFFIC * needed_bytes:
        ((source, kind), _), *_ = moved.most_common(1)
        remedy = {
            "cube": "Operands are loaded again for each tile, so use a larger matmul tile.",
            "vector": "Values pass between tasks through global memory. Give neighbouring ops "
            "one tile shape that holds whole rows, and few enough of them to fit the buffer.",
        }
        text = f"it moves {size(moved.total())} and needs {size(needed_bytes)}. {remedy[kind]}"
        yield (moved.total() - needed_bytes) / chip.L2_BYTES_PER_CYCLE, source, text


def _most(by_source: Counter[str]) -> str:
    return by_source.most_common(1)[0][0]


def _time(cycles: float) -> str:
    return f"{cycles / chip.CYCLES_PER_MICROSECOND:,.0f} µs"
