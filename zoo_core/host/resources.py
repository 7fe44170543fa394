"""Refuse work that cannot fit, before it starts."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from zoo_core.errors import ZooError

_CGROUP = Path("/sys/fs/cgroup")
# For cgroups v2 and v1: a container's limit, its use, its statistics, and their names' prefix.
_CONTAINER_FILES = (
    ("memory.max", "memory.current", "memory.stat", ""),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_",
    ),
)


def available_memory() -> int:
    """The bytes that are free on the machine or, if that is less, within the container's limit."""
    free = int(psutil.virtual_memory().available)
    for *files, prefix in _CONTAINER_FILES:
        with suppress(OSError, ValueError):  # no container, or one whose limit is "max"
            limit, used, statistics = ((_CGROUP / file).read_text() for file in files)
            sizes = dict(map(str.split, statistics.splitlines()))
            # Cached files count as used, but the kernel drops them when memory is needed.
            cached = sum(int(sizes.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
            free = min(free, max(0, int(limit) - int(used) + cached))
    return free


def require_memory(size: int, doing: str) -> None:
    if size > (free := available_memory()):
        raise ZooError(f"{doing} needs about {_gb(size)} of memory, and {_gb(free)} is available")


def require_disk(size: int, folder: Path, doing: str) -> None:
    existing = next(
        path for path in (folder.absolute(), *folder.absolute().parents) if path.exists()
    )
    if size > (free := shutil.disk_usage(existing).free):
        raise ZooError(f"{doing} needs {_gb(size)} in {existing}, which has {_gb(free)} free")


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
