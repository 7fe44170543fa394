"""`zoo profile`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.filesize import decimal as size
from typer import Option

from zoo_core.cli import options, terminal
from zoo_core.cli.terminal import say
from zoo_core.errors import ZooError

if TYPE_CHECKING:
    from zoo_core.profiling.profiling import KernelProfile, LayerProfile, Profile, Workload

Earlier = dict[tuple[str, str, int], int]  # (kind of layer, kernel, which launch of it) -> estimate

_WHOLE = "whole"


def profile(
    model: options.Model,
    stage: Annotated[Literal["decode", "prefill"], Option(help="The kind of step.")] = "decode",
    batch: Annotated[
        int | None, Option(min=1, help="Sequences.", show_default="16 in decode, 1 in prefill")
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens a sequence.", show_default="2048, 512 in prefill")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="DIR", help="Write Perfetto traces and task graphs.")
    ] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the swimlane: .png, .svg or .pdf.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="FILE.json", help="Show the change from an earlier --json.")
    ] = None,
    weights: options.Weights = None,
    revision: options.Revision = None,
    platform: options.Platform = "auto",
    device: options.Device = None,
    dtype: options.Dtype = "bfloat16",
    quantization: options.Quantization = None,
    plugin: options.Plugin = None,
    json: options.Json = False,
) -> None:
    """Simulate each kernel on PyPTO's cost model of a 910B. Needs no weights."""
    from zoo_core.ascend.platforms import Npu, select_platform
    from zoo_core.profiling.launches import dry_network
    from zoo_core.profiling.profiling import Workload, profile_step
    from zoo_core.runtime.build import Build
    from zoo_core.runtime.source import resolve

    if against and json:
        raise ZooError("--against adds a column to the tables, so it does not go with --json")
    if plot:
        from zoo_core.profiling import swimlane

        swimlane.check_destination(plot)
    target = select_platform(platform, device)
    source = resolve(model, weights, revision, plugin_name=plugin)
    network = dry_network(source, Build(dtype, quantization=quantization), routed=True)
    usual_batch, usual_context = (16, 2048) if stage == "decode" else (1, 512)
    context = context or min(usual_context, network.config.context_limit)
    workload = Workload(source.name, stage, batch or usual_batch, context, dtype, quantization)
    earlier = _read_earlier(against, workload) if against else None
    with terminal.showing_progress():
        result = profile_step(network, workload, trace, target if isinstance(target, Npu) else None)
    if json:
        terminal.print_json(result.to_json())
    else:
        _show(result, earlier)
    if plot:
        swimlane.plot(result, plot)


def _estimates(part: dict[str, Any]) -> Earlier:
    seen: Counter[str] = Counter()
    estimates = {}
    for kernel in [*part["kernels"], {**part, "name": _WHOLE}]:
        seen[kernel["name"]] += 1
        estimates[part["kind"], kernel["name"], seen[kernel["name"]]] = int(
            kernel["estimate_cycles"]
        )
    return estimates


def _read_earlier(path: Path, workload: Workload) -> Earlier:
    from zoo_core.profiling.profiling import FORMAT_VERSION
    from zoo_core.runtime.checkpoint.files import read_json

    saved = read_json(path)
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise ZooError(f"{path} was written by a newer zoo: upgrade zoo")
        for key in ("stage", "batch", "context"):
            if saved[key] != getattr(workload, key):
                raise ZooError(f"{path} has {key} {saved[key]!r}, not {getattr(workload, key)!r}")
        parts = [*saved["layers"], saved["ends"]]
        return {key: cycles for part in parts for key, cycles in _estimates(part).items()}
    except (KeyError, TypeError, ValueError) as error:
        raise ZooError(f"{path} was not written by `zoo profile --json`") from error


def _show(profile: Profile, earlier: Earlier | None) -> None:
    from zoo_core.profiling.profiling import CYCLES_PER_MICROSECOND

    work = profile.workload
    precision = " with ".join(filter(None, [work.dtype, work.quantization]))
    say(f"{work.model}, {precision}: {work.stage}, batch {work.batch}, context {work.context:,}")
    say("Simulated cycles, from PyPTO's cost model of a 910B. Not measured on hardware.", "yellow")
    for part in (*profile.layers, profile.ends):
        title = "Embedding and LM head"
        if part is not profile.ends:
            title = f"One of {part.count} {part.kind} layers"
        say()
        say(f"{title}: {part.estimate_cycles / CYCLES_PER_MICROSECOND:,.0f} µs, simulated", "bold")
        _show_part(part, earlier)
    say()
    milliseconds = profile.step_cycles / CYCLES_PER_MICROSECOND / 1000
    say(f"A whole step: {profile.step_cycles:,} cycles, {milliseconds:,.1f} ms, simulated", "bold")


def _show_part(part: LayerProfile, earlier: Earlier | None) -> None:
    headings = ["kernel", "estimate", "floor", "ratio", "bound", "cost model", "moved"]
    headings += ["cube", "vector", "tasks", "edges"]
    rows = [
        [
            *(
                k.name,
                *_beside_floor(k),
                k.bound,
                f"{k.model_cycles:,}",
                size(k.bytes),
            ),
            *(f"{k.cube_utilisation:.0%}", f"{k.vector_utilisation:.0%}"),
            *(f"{k.tasks:,}", f"{k.edges:,}"),
        ]
        for k in part.kernels
    ]
    rows.append([_WHOLE, *_beside_floor(part), *[""] * 7])
    if times := [k.measured_microseconds for k in part.kernels if k.measured_microseconds]:
        headings.append("µs on the card")
        for row, microseconds in zip(rows, [*times, sum(times)], strict=True):
            row.append(f"{microseconds:,.1f}")
    if earlier is not None:
        headings.append("change")
        for row, (key, now) in zip(rows, _estimates(part.to_json()).items(), strict=True):
            row.append(f"{now / earlier[key] - 1:+.1%}" if earlier.get(key) else "new")
    terminal.table(headings, rows)


def _beside_floor(item: KernelProfile | LayerProfile) -> list[str]:
    ratio = item.estimate_cycles / max(item.floor_cycles, 1)
    return [f"{item.estimate_cycles:,}", f"{item.floor_cycles:,}", f"{ratio:,.2f}x"]
