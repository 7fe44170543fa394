"""The tables of `zoo profile`."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

from rich.filesize import decimal as size

from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.cli.terminal import say, table
from zoo_runner.profiling.baseline import Baseline
from zoo_runner.profiling.kernels import KernelProfile
from zoo_runner.profiling.profiling import (
    CollectiveProfile,
    LayerProfile,
    Profile,
    Workload,
    over_floor_by_kind,
)

_OTHER_MEASURE = (
    "The earlier file's measure differs, since an earlier zoo wrote it. "
    "Much of each change below is the measure's, and not the kernel's."
)
_MOST_LINES = 8
_PATH_KINDS = {
    "launch": "launch",
    "control": "waiting for the control CPU",
    "barrier": "barriers",
    "queue": "waiting for a core or a scheduler",
    "cube": "cube tasks",
    "vector": "vector tasks",
}


def show_step(profile: Profile, baseline: Baseline | None) -> None:
    work = profile.workload
    after = f" at position {work.position:,}" if work.position else ""
    _heading(work, f", batch {work.batch}, context {work.context:,}{after}")
    if baseline and not baseline.same_measure:
        say(_OTHER_MEASURE, "yellow")
    for part in profile.parts:
        title = f"One of {part.count} {part.kind} layers"
        say()
        say(f"{'Embedding and LM head' if part is profile.ends else title}: {_time(part)}", "bold")
        _show_part(part, baseline.changes(part, work.kernel) if baseline else None)
        for kernel in part.kernels:
            if len(kernel.ops) > 1:
                say(f"{kernel.name} fuses {', '.join(kernel.ops)}")
            if work.kernel:
                show_where_the_time_goes(kernel)
    say()
    whole = f"{work.kernel} in a whole step" if work.kernel else "A whole step"
    milliseconds = profile.step_cycles / CYCLES_PER_MICROSECOND / 1000
    say(f"{whole}: {profile.step_cycles:,} cycles, {milliseconds:,.1f} ms, simulated", "bold")
    least, most = (microseconds / 1000 for microseconds in profile.host_microseconds)
    say(
        f"Launches: {profile.step_launches:,}. The host takes {least:,.1f} to {most:,.1f} ms "
        "to make them one by one, while the card works."
    )
    if not work.kernel:
        say("--kernel NAME shows one launch's time by source line, with advice.")
    _show_warnings([profile])


def show_where_the_time_goes(kernel: KernelProfile) -> None:
    """Its busiest lines, its critical path and its advice, but not its warnings."""
    if kernel.lines:
        lines, pipes = kernel.lines[:_MOST_LINES], list(kernel.lines[0].busy_cycles)
        pipes = [pipe for pipe in pipes if any(line.busy_cycles[pipe] for line in lines)]
        say()
        say(f"Busy cycles of {kernel.name} on each pipe, summed over the cores", "bold")
        rows = (
            [Path(line.source).name, *(f"{line.busy_cycles[p]:,}" for p in pipes), size(line.bytes)]
            for line in lines
        )
        table(["line", *pipes, "moved"], rows)
    say(f"It moves {size(kernel.bytes)}, and needs {size(kernel.needed_bytes)}.")
    longest = sorted(kernel.critical_path, key=lambda part: -part.cycles)[:_MOST_LINES]
    say()
    say("The longest parts of its critical path, in order", "bold")
    rows = (
        [_PATH_KINDS[p.kind], Path(p.source).name, f"{p.cycles / CYCLES_PER_MICROSECOND:,.1f}"]
        for p in kernel.critical_path
        if p in longest
    )
    table(["part", "line", "µs"], rows)
    for hint in kernel.advice:
        say(f"Advice: {hint}")


def show_sweep(profiles: Sequence[Profile]) -> None:
    _heading(profiles[0].workload, "")
    for kind, ratios in over_floor_by_kind(profiles).items():
        batches, contexts = (sorted(set(sizes)) for sizes in zip(*ratios, strict=True))
        say()
        say(f"Time over the floor of {profiles[0].workload.kernel or 'a layer'} ({kind})", "bold")
        table(
            ["batch", *(f"context {context:,}" for context in contexts)],
            ([str(b), *(f"{ratios[b, context]:.2f}x" for context in contexts)] for b in batches),
        )
        (batch, context), worst = max(ratios.items(), key=lambda point: point[1])
        say(
            f"Geometric mean {geometric_mean(ratios.values()):.2f}x; "
            f"worst {worst:.2f}x, at batch {batch} and context {context:,}"
        )
    _show_warnings(profiles)


def _heading(work: Workload, sizes: str) -> None:
    precision = " with ".join(filter(None, [work.dtype, work.quantization]))
    count = work.tensor_parallel_size * work.data_parallel_size
    ranks = f", one of {count} ranks" if count > 1 else ""
    ranks += f" in {work.data_parallel_size} groups" if work.data_parallel_size > 1 else ""
    say(f"{work.model}, {precision}{ranks}: {work.stage}{sizes}")
    for override in work.overrides:
        say(f"With the override {override}")
    say("Simulated cycles of a 910B, with launches. Not measured on hardware.", "yellow")


def _time(part: LayerProfile) -> str:
    return f"{part.estimate_cycles / CYCLES_PER_MICROSECOND:,.0f} µs, simulated"


def _show_part(part: LayerProfile, changes: list[float | None] | None) -> None:
    kernels, blanks = part.kernels, [""] * len(part.collectives)
    items: list[KernelProfile | CollectiveProfile | LayerProfile] = [*part.items, part]
    collectives = [collective.name for collective in part.collectives]
    columns = {
        "kernel": [*(k.name for k in kernels), *collectives, "whole"],
        "estimate": [f"{item.estimate_cycles:,}" for item in items],
        "floor": [f"{item.floor_cycles:,}" for item in items],
        "ratio": [f"{item.estimate_cycles / max(item.floor_cycles, 1):,.2f}x" for item in items],
        "bound": [*(k.bound for k in kernels), *blanks, ""],
        "moved": [*(size(item.bytes) for item in part.items), ""],
        "needed": [*(size(k.needed_bytes) for k in kernels), *blanks, ""],
        "cube": [*(f"{k.cube_utilisation:.0%}" for k in kernels), *blanks, ""],
        "vector": [*(f"{k.vector_utilisation:.0%}" for k in kernels), *blanks, ""],
        "stitches": [*(f"{k.stitches:,}" for k in kernels), *blanks, ""],
        "bodies": [*(f"{k.bodies:,}" for k in kernels), *blanks, ""],
        "tasks": [*(f"{k.tasks:,}" for k in kernels), *blanks, ""],
    }
    if any(cycles := [k.pypto_cycles or 0 for k in kernels]):
        columns["PyPTO's model"] = [*(f"{n:,}" for n in cycles), *blanks, f"{sum(cycles):,}"]
    if any(times := [k.measured_microseconds or 0 for k in kernels]):
        columns["µs on the card"] = [*(f"{n:,.1f}" for n in times), *blanks, f"{sum(times):,.1f}"]
    if changes:
        columns["change"] = ["new" if change is None else f"{change:+.1%}" for change in changes]
    table(list(columns), zip(*columns.values(), strict=True))


def _show_warnings(profiles: Sequence[Profile]) -> None:
    kernels = [k for profile in profiles for part in profile.parts for k in part.kernels]
    for race in dict.fromkeys(f"{k.name}: {race}" for k in kernels for race in k.races):
        say(f"This time does not count, since the launch races. {race}", "red")
    found = ((k.name, warning) for k in kernels for warning in k.warnings)
    warnings = dict.fromkeys(f"{name}, {warning}" for name, warning in found)
    if warnings:
        say()
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
