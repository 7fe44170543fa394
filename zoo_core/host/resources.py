"""Refuse work that cannot fit, before it starts."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from zoo_core.errors import ZooError

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def available_memory() -> int:
    limits = [int(psutil.virtual_memory().available)]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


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
