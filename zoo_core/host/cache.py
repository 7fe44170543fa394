"""Where zoo keeps files: one cache folder, with scratch folders inside it.

The folder may also hold the user's own files, under any name.
"""

import errno
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from zoo_core.errors import ZooError

_SETTLED_SECONDS = 60
_MARKER = ".zoo-scratch"  # it holds its folder's name, so a copy under another name is not zoo's
_CANNOT_WRITE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_dir(name: str) -> Path:
    folder = _root() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unusable("use", error) from error
    return folder


@contextmanager
def writing_to_the_cache() -> Iterator[None]:
    """Name the cache folder when it is full or read-only."""
    try:
        yield
    except OSError as error:
        if error.errno in _CANNOT_WRITE and Path(error.filename or _root()).is_relative_to(_root()):
            raise _unusable("write to", error) from error
        raise


@contextmanager
def scratch_dir() -> Iterator[Path]:
    """For large temporary files, which must not go to a /tmp that is held in memory."""
    root = cache_dir("scratch")
    with ExitStack() as held:
        with writing_to_the_cache():
            _sweep(root)
            folder = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="zoo", dir=root)))
            held.enter_context(locked(folder, fcntl.LOCK_SH))
            (folder / _MARKER).write_text(folder.name)
        yield folder


@contextmanager
def locked(folder: Path, mode: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _root() -> Path:
    root = os.environ.get("ZOO_CACHE_DIR") or platformdirs.user_cache_dir("zoo")
    return Path(root).expanduser().absolute()


def _unusable(verb: str, error: OSError) -> ZooError:
    return ZooError(
        f"cannot {verb} the cache folder {_root()}: {error.strerror}. Set ZOO_CACHE_DIR to another."
    )


def _sweep(root: Path) -> None:
    """Remove what killed runs left. A live run holds its folder's lock, or just made it."""
    for folder in root.glob("zoo*"):
        with suppress(OSError):
            ours = (folder / _MARKER).read_bytes() == os.fsencode(folder.name)
            if ours and time.time() - folder.stat().st_mtime > _SETTLED_SECONDS:
                with locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)
