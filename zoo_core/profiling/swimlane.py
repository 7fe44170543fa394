"""`--plot`: each kind of layer's tasks on the cores, kernel after kernel."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from zoo_core.errors import ZooError
from zoo_core.profiling.profiling import CUBE_CORES, VECTOR_CORES, LayerProfile, Profile

_FORMATS = (".png", ".svg", ".pdf")
_NAMED_SHARE = 0.012  # of the layer's time: narrower kernels' names would overlap


def check_destination(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ZooError(f"--plot needs a file ending in {', '.join(_FORMATS)}, not {path}")
    if not path.absolute().parent.is_dir():
        raise ZooError(f"cannot write {path}: there is no folder {path.parent}")


def plot(profile: Profile, path: Path) -> None:
    figure = Figure(figsize=(14, 5 * len(profile.layers)), layout="constrained")
    work = profile.workload
    title = f"{work.model}: {work.stage}, batch {work.batch}, context {work.context:,} (simulated)"
    figure.suptitle(title, parse_math=False)
    for number, layer in enumerate(profile.layers, start=1):
        _draw(figure.add_subplot(len(profile.layers), 1, number), layer)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise ZooError(f"cannot write {path}: {error.strerror}") from error


def _draw(axes: Axes, layer: LayerProfile) -> None:
    start, total, names = 0, sum(kernel.model_cycles for kernel in layer.kernels), {}
    for number, kernel in enumerate(layer.kernels):
        lines = [[(start + t.start, t.core), (start + t.end, t.core)] for t in kernel.swimlane]
        axes.add_collection(LineCollection(lines, colors=f"C{number % 10}", linewidths=2.5))
        axes.axvline(start, color="0.85", linewidth=0.6)
        if kernel.model_cycles > _NAMED_SHARE * total:
            names[start + kernel.model_cycles / 2] = kernel.name
        start += kernel.model_cycles
    axes.set(xlim=(0, total), ylim=(CUBE_CORES + VECTOR_CORES, -1))
    axes.set_xlabel(f"cost-model cycles of one {layer.kind} layer", parse_math=False)
    axes.set_yticks([CUBE_CORES / 2, CUBE_CORES + VECTOR_CORES / 2], ["cube", "vector"])
    axes.axhline(CUBE_CORES - 0.5, color="0.4", linewidth=0.6)
    above = axes.secondary_xaxis("top")
    above.set_xticks(list(names), list(names.values()), rotation=60, ha="left", parse_math=False)
