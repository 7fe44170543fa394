"""Where zoo keeps files: one cache folder, with scratch folders inside it."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from zoo_core.errors import ZooError

_SETTLED_SECONDS = 60


def cache_dir(name: str) -> Path:
    root = os.environ.get("ZOO_CACHE_DIR") or platformdirs.user_cache_dir("zoo")
    folder = Path(root).expanduser().absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ZooError(
            f"cannot use the cache folder {root}: {error.strerror}. Set ZOO_CACHE_DIR to another."
        ) from error
    return folder


@contextmanager
def scratch_dir() -> Iterator[Path]:
    """For large temporary files, which must not go to a /tmp that is held in memory."""
    root = cache_dir("scratch")
    _sweep(root)
    with tempfile.TemporaryDirectory(dir=root) as folder, locked(Path(folder), fcntl.LOCK_SH):
        yield Path(folder)


@contextmanager
def locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _sweep(root: Path) -> None:
    """Remove what killed runs left. A live run holds its folder's lock, or just made it."""
    for folder in root.iterdir():
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _SETTLED_SECONDS:
                with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)
