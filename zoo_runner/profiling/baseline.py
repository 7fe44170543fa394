"""`--against`: the estimates in a file that `zoo profile --json` wrote."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError
from zoo_runner.checkpoint.files import read_json
from zoo_runner.profiling.profiling import FORMAT_VERSION, LayerProfile, Workload

_Key = tuple[str, str, int]  # a kind of layer, a kernel, and which launch of it


@dataclass(frozen=True)
class Baseline:
    estimates: dict[_Key, int]
    same_measure: bool
    kernel: str | None

    def changes(self, part: LayerProfile, kernel: str | None) -> list[float | None]:
        """The relative change of each launch and collective, then of their sum. None if new."""
        now = _estimates(part.to_json())
        before = [self.estimates.get(key) for key in now]
        if kernel or self.kernel:  # one of the two files has only some of the layer's launches
            total = sum(filter(None, before)) if all(before) else None
        else:
            total = sum(n for (kind, *_), n in self.estimates.items() if kind == part.kind)
        pairs = zip([*now.values(), part.estimate_cycles], [*before, total], strict=True)
        return [new / old - 1 if old else None for new, old in pairs]


def read_baseline(path: Path, workload: Workload) -> Baseline:
    saved = read_json(path)
    try:
        if saved["format_version"] > FORMAT_VERSION:
            raise ZooError(f"{path} was written by a newer zoo: upgrade zoo")
        if "points" in saved:
            raise ZooError(f"{path} holds a sweep, and --against takes the profile of one step")
        if _place(saved["model"]) != _place(workload.model):
            raise ZooError(f"{path} is a profile of {saved['model']}, not of {workload.model}")
        saved = {"position": 0} | saved
        for key in ("stage", "batch", "context", "position"):
            if saved[key] != getattr(workload, key):
                raise ZooError(f"{path} has {key} {saved[key]!r}, not {getattr(workload, key)!r}")
        parts = [*saved["layers"], saved["ends"]]
        estimates = {key: cycles for part in parts for key, cycles in _estimates(part).items()}
    except (KeyError, TypeError, ValueError, OverflowError, AttributeError) as error:
        raise ZooError(f"{path} was not written by `zoo profile --json`") from error
    return Baseline(estimates, saved["format_version"] == FORMAT_VERSION, saved.get("kernel"))


def _place(model: str) -> Path:
    """A folder is the same model however its path was spelt."""
    return Path(model).expanduser().resolve()


def _estimates(part: dict[str, Any]) -> dict[_Key, int]:
    seen: Counter[str] = Counter()
    estimates = {}
    timed = [one for one in part.get("collectives", ()) if "estimate_cycles" in one]  # version 3
    for item in (*part["kernels"], *timed):
        name = item.get("name") or f"all-reduce ({item['op']})"
        seen[name] += 1
        estimates[part["kind"], name, seen[name]] = int(item["estimate_cycles"])
    return estimates
