"""Where zoo keeps files: one cache folder, with scratch folders inside it."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from zoo_core.errors import ZooError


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
    with tempfile.TemporaryDirectory(dir=cache_dir("scratch")) as folder:
        yield Path(folder)
