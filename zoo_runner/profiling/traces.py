"""`--trace`: a launch's tasks for Perfetto, and its task graph for Graphviz."""

import json
from collections.abc import Iterable
from pathlib import Path

from zoo_core.errors import ZooError
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.profiling.kernels import KernelProfile
from zoo_runner.profiling.outputs import file_name


def write_traces(profiles: Iterable[KernelProfile], folder: Path) -> None:
    """Two files for each distinct launch, in a folder that `prepare_folder` has made."""
    distinct = {(p.name, p.task_graph, p.estimate_cycles): p for p in profiles}
    try:
        for number, profile in enumerate(distinct.values(), 1):
            stem = folder / file_name(number, profile.name)
            Path(f"{stem}.dot").write_text(profile.task_graph)
            Path(f"{stem}.perfetto.json").write_text(_as_perfetto(profile))
    except OSError as error:
        raise ZooError(f"cannot write to {folder}: {error.strerror}") from error


def _as_perfetto(profile: KernelProfile) -> str:
    lanes = {span.core: "cube" if span.on_cube else "vector" for span in profile.swimlane}
    events: list[dict[str, object]] = [
        {"ph": "M", "name": "thread_name", "pid": 0, "tid": core, "args": {"name": kind}}
        for core, kind in lanes.items()
    ]
    for (core, start, end), source in zip(profile.swimlane, profile.task_sources, strict=True):
        begins, lasts = (cycles / CYCLES_PER_MICROSECOND for cycles in (start, end - start))
        name = Path(source).name
        events.append({"ph": "X", "name": name, "pid": 0, "tid": core, "ts": begins, "dur": lasts})
    return json.dumps({"traceEvents": events, "otherData": {"simulated": True}})
