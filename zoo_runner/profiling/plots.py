"""`--plot`: a step's tasks on the cores, or a sweep's times over their floors."""

import io
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from zoo_core.errors import ZooError
from zoo_core.host.outputs import OutputFile
from zoo_core.ops.chip import CUBE_CORES, CYCLES_PER_MICROSECOND, VECTOR_CORES
from zoo_runner.profiling.profiling import LayerProfile, Profile, over_floor_by_kind

_FORMATS = (".png", ".svg", ".pdf")
_TITLE = "zoo profile, simulated"
# Older plots lack that title: an SVG has its heading, and a PNG is matplotlib's at 110 dpi.
_SIGNATURE = _TITLE.encode() + rb"|\(simulated\) -->|(?s:Matplotlib.{,200}pHYs\0\0\x10\xeb)"
_NAMED_SHARE = 0.012  # of the layer's time: narrower kernels' names would overlap


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ZooError(f"--plot needs a file ending in {', '.join(_FORMATS)}, not {path}")
    if not path.absolute().parent.is_dir():
        raise ZooError(f"cannot write {path}: there is no folder {path.parent}")
    OutputFile(path, "--plot", _SIGNATURE).check()


def plot_swimlane(profile: Profile, path: Path) -> None:
    layers, work = profile.layers or profile.parts, profile.workload
    figure = Figure(figsize=(14, 5 * len(layers)), layout="constrained")
    for number, layer in enumerate(layers, start=1):
        _draw_tasks(figure.add_subplot(len(layers), 1, number), layer)
    _save(figure, f"{work.model}: {work.stage}, batch {work.batch}, context {work.context:,}", path)


def plot_sweep(profiles: Sequence[Profile], path: Path) -> None:
    kinds, work = over_floor_by_kind(profiles), profiles[0].workload
    figure = Figure(figsize=(9, 4.5 * len(kinds)), layout="constrained")
    for number, (kind, ratios) in enumerate(kinds.items(), start=1):
        axes = figure.add_subplot(len(kinds), 1, number)
        contexts = sorted({context for _, context in ratios})
        for batch in sorted({batch for batch, _ in ratios}):
            line = [ratios[batch, context] for context in contexts]
            axes.plot(contexts, line, marker="o", label=f"batch {batch}")
        axes.axhline(1, color="0.4", linewidth=0.8)
        axes.set(xscale="log", xlabel="context, in tokens", ylabel="time over the floor")
        axes.set_xticks(contexts, [f"{context:,}" for context in contexts])
        axes.minorticks_off()
        axes.set_title(f"{work.kernel or 'one layer'}, {kind}", parse_math=False)
        axes.legend()
    _save(figure, f"{work.model}: {work.stage}", path)


def _save(figure: Figure, title: str, path: Path) -> None:
    figure.suptitle(f"{title} (simulated)", parse_math=False)
    picture, kind = io.BytesIO(), path.suffix.lower().removeprefix(".")
    figure.savefig(picture, format=kind, dpi=110, metadata={"Title": _TITLE})
    OutputFile(path, "--plot", _SIGNATURE).write(picture.getvalue())


def _draw_tasks(axes: Axes, layer: LayerProfile) -> None:
    start, total, names = 0.0, layer.estimate_cycles / CYCLES_PER_MICROSECOND, {}
    for number, kernel in enumerate(layer.kernels):
        lines = [
            [(start + cycle / CYCLES_PER_MICROSECOND, core) for cycle in ends]
            for core, *ends in kernel.swimlane
        ]
        axes.add_collection(LineCollection(lines, colors=f"C{number % 10}", linewidths=2.5))
        axes.axvline(start, color="0.85", linewidth=0.6)
        if kernel.microseconds > _NAMED_SHARE * total:
            names[start + kernel.microseconds / 2] = kernel.name
        start += kernel.microseconds
    axes.set(xlim=(0, total), ylim=(CUBE_CORES + VECTOR_CORES, -1))
    axes.set_xlabel(f"µs of one {layer.kind} layer", parse_math=False)
    axes.set_yticks([CUBE_CORES / 2, CUBE_CORES + VECTOR_CORES / 2], ["cube", "vector"])
    axes.axhline(CUBE_CORES - 0.5, color="0.4", linewidth=0.6)
    above = axes.secondary_xaxis("top")
    above.set_xticks(list(names), list(names.values()), rotation=60, ha="left", parse_math=False)
