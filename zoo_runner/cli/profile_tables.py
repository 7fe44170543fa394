"""The tables of `zoo profile`."""

from collections.abc import Sequence
from statistics import geometric_mean

from rich.filesize import decimal as size

from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.cli.terminal import say, table
from zoo_runner.profiling.baseline import Baseline
from zoo_runner.profiling.kernels import KernelProfile
from zoo_runner.profiling.profiling import LayerProfile, Profile, Workload, over_floor_by_kind

_OTHER_MEASURE = (
    "The earlier file's measure differs: it is PyPTO's cost model, with launches free. "
    "The changes below are mostly the measure's, not the kernels'."
)


def show_step(profile: Profile, baseline: Baseline | None) -> None:
    work = profile.workload
    _heading(work, f", batch {work.batch}, context {work.context:,}")
    if baseline and not baseline.same_measure:
        say(_OTHER_MEASURE, "yellow")
    for part in profile.parts:
        title = f"One of {part.count} {part.kind} layers"
        say()
        say(f"{'Embedding and LM head' if part is profile.ends else title}: {_time(part)}", "bold")
        _show_part(part, baseline.changes(part, work.kernel) if baseline else None)
        for fused in (kernel for kernel in part.kernels if len(kernel.ops) > 1):
            say(f"{fused.name} fuses {', '.join(fused.ops)}")
        for collective in part.collectives:
            say(f"All-reduce ({collective.op}) of {size(collective.bytes)}, which is not timed")
    say()
    whole = f"{work.kernel} in a whole step" if work.kernel else "A whole step"
    milliseconds = profile.step_cycles / CYCLES_PER_MICROSECOND / 1000
    say(f"{whole}: {profile.step_cycles:,} cycles, {milliseconds:,.1f} ms, simulated", "bold")
    least, most = (microseconds / 1000 for microseconds in profile.host_microseconds)
    say(
        f"Launches: {profile.step_launches:,}. The host takes {least:,.1f} to {most:,.1f} ms "
        "to make them one by one, while the card works."
    )
    _show_warnings([profile])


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
    ranks = f", one of {work.tensor_parallel_size} ranks" if work.tensor_parallel_size > 1 else ""
    say(f"{work.model}, {precision}{ranks}: {work.stage}{sizes}")
    for override in work.overrides:
        say(f"With the override {override}")
    say("Simulated cycles of a 910B, with launches. Not measured on hardware.", "yellow")


def _time(part: LayerProfile) -> str:
    return f"{part.estimate_cycles / CYCLES_PER_MICROSECOND:,.0f} µs, simulated"


def _show_part(part: LayerProfile, changes: list[float | None] | None) -> None:
    kernels = part.kernels
    items: list[KernelProfile | LayerProfile] = [*kernels, part]
    columns = {
        "kernel": [*(f"{k.name} (races)" if k.races else k.name for k in kernels), "whole"],
        "estimate": [f"{item.estimate_cycles:,}" for item in items],
        "floor": [f"{item.floor_cycles:,}" for item in items],
        "ratio": [f"{item.estimate_cycles / max(item.floor_cycles, 1):,.2f}x" for item in items],
        "bound": [*(k.bound for k in kernels), ""],
        "moved": [*(size(k.bytes) for k in kernels), ""],
        "cube": [*(f"{k.cube_utilisation:.0%}" for k in kernels), ""],
        "vector": [*(f"{k.vector_utilisation:.0%}" for k in kernels), ""],
        "workspace": [*(size(k.workspace_bytes) for k in kernels), ""],
        "stitches": [*(f"{k.stitches:,}" for k in kernels), ""],
        "tasks": [*(f"{k.tasks:,}" for k in kernels), ""],
        "edges": [*(f"{k.edges:,}" for k in kernels), ""],
    }
    if any(cycles := [k.pypto_cycles or 0 for k in kernels]):
        columns["PyPTO's model"] = [f"{n:,}" for n in [*cycles, sum(cycles)]]
    if any(times := [k.measured_microseconds or 0 for k in kernels]):
        columns["µs on the card"] = [f"{n:,.1f}" for n in [*times, sum(times)]]
    if changes:
        columns["change"] = ["new" if change is None else f"{change:+.1%}" for change in changes]
    table(list(columns), zip(*columns.values(), strict=True))


def _show_warnings(profiles: Sequence[Profile]) -> None:
    kernels = [k for profile in profiles for part in profile.parts for k in part.kernels]
    for race in dict.fromkeys(f"{k.name}: {race}" for k in kernels for race in k.races):
        say(f"This time does not count, since the launch races. {race}", "red")
    warnings = dict.fromkeys(f"{k.name}, {warning}" for k in kernels for warning in k.warnings)
    if warnings:
        say()
    for warning in warnings:
        say(f"Warning: {warning}", "yellow")
