"""`--plot`: a step's tasks on the cores, or a sweep's times over their floors."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from zoo_core.errors import ZooError
from zoo_core.host.outputs import OutputFile
from zoo_core.ops.chip import CUBE_CORES, CYCLES_PER_MICROSECOND, VECTOR_CORES
from zoo_runner.profiling.kernels import KernelProfile
from zoo_runner.profiling.profiling import Profile, over_floor_by_kind

_FORMATS = (".png", ".svg", ".pdf")
_TITLE = "zoo profile, simulated"
# Older plots lack that title: an SVG has its heading, and a PNG is matplotlib's at 110 dpi.
_SIGNATURE = _TITLE.encode() + rb"|\(simulated\) -->|(?s:Matplotlib.{,200}pHYs\0\0\x10\xeb)"
_NAMED_SHARE = 0.012  # of the layer's time: narrower kernels' names would overlap
_COLOURS = [f"C{number}" for number in range(10) if number != 7]  # grey is for all other lines


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ZooError(f"--plot needs a file ending in {', '.join(_FORMATS)}, not {path}")
    if not path.absolute().parent.is_dir():
        raise ZooError(f"cannot write {path}: there is no folder {path.parent}")
    OutputFile(path, "--plot", _SIGNATURE).check()


def plot_swimlane(profile: Profile, path: Path) -> None:
    work, layers = profile.workload, profile.layers or profile.parts
    title = f"{work.model}: {work.stage}, batch {work.batch}, context {work.context:,}"
    plot_launches(
        title, {f"one {part.kind} layer's launches": part.kernels for part in layers}, path
    )


def plot_launches(title: str, panels: Mapping[str, Sequence[KernelProfile]], path: Path) -> None:
    """Each panel has its launches' tasks one after another, coloured by source line."""
    figure = Figure(figsize=(14, 5 * len(panels)), layout="constrained")
    for number, (label, kernels) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(len(panels), 1, number)
        _draw_tasks(axes, kernels)
        axes.set_xlabel(f"µs of {label}", parse_math=False)
    _save(figure, title, path)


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


def _draw_tasks(axes: Axes, kernels: Sequence[KernelProfile]) -> None:
    start, total, names = 0.0, sum(kernel.microseconds for kernel in kernels), {}
    by_source: dict[str, list[list[tuple[float, int]]]] = {}
    busy: Counter[str] = Counter()
    for kernel in kernels:
        for (core, *ends), source in zip(kernel.swimlane, kernel.task_sources, strict=True):
            segment = [(start + cycle / CYCLES_PER_MICROSECOND, core) for cycle in ends]
            by_source.setdefault(source, []).append(segment)
            busy[source] += ends[1] - ends[0]
        axes.axvline(start, color="0.85", linewidth=0.6)
        if kernel.microseconds > _NAMED_SHARE * total:
            names[start + kernel.microseconds / 2] = kernel.name
        start += kernel.microseconds
    axes.set(xlim=(0, total), ylim=(CUBE_CORES + VECTOR_CORES, -1))
    for (source, _), colour in zip_longest(busy.most_common(), _COLOURS[: len(busy)]):
        label = Path(source).name.replace("$", r"\$") if colour else None
        tasks = LineCollection(
            by_source[source], colors=colour or "0.6", linewidths=2.5, label=label
        )
        axes.add_collection(tasks)
    if busy:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), title="busiest line")
    axes.set_yticks([CUBE_CORES / 2, CUBE_CORES + VECTOR_CORES / 2], ["cube", "vector"])
    axes.axhline(CUBE_CORES - 0.5, color="0.4", linewidth=0.6)
    above = axes.secondary_xaxis("top")
    above.set_xticks(list(names), list(names.values()), rotation=60, ha="left", parse_math=False)
