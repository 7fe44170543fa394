"""Folders that are slow to make, kept between runs under a limit on their total size."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pydantic

from zoo_core.errors import ZooError
from zoo_core.host.cache import cache_dir, locked, scratch_dir

_DEFAULT_LIMIT = "20GB"
_LISTING = "kept.json"


@contextmanager
def kept(key: object, make: Callable[[Path], None]) -> Iterator[Path]:
    """A folder that `make` filled, now or in an earlier run with an equal `repr(key)`.

    The key must hold all that the contents depend on. A folder that has changed is made again.
    """
    root, limit = cache_dir("kept"), _limit()
    folder = root / hashlib.sha256(repr(key).encode()).hexdigest()
    with ExitStack() as held:
        if not _opened(folder, held):
            new = held.enter_context(scratch_dir()) / "new"
            new.mkdir()
            make(new)
            (new / _LISTING).write_text(_listing(new))
            held.enter_context(locked(new, fcntl.LOCK_SH))
            _remove_unless_in_use(folder)
            if not (_make_room(root, limit - _size(new)) and _moved(new, folder)):
                folder = new
        yield folder


def _limit() -> int:
    text = os.environ.get("ZOO_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text)
    except pydantic.ValidationError as error:
        raise ZooError(f"ZOO_CACHE_LIMIT must be a size such as 20GB, not {text!r}") from error


def _opened(folder: Path, held: ExitStack) -> bool:
    with suppress(OSError), ExitStack() as lock:
        lock.enter_context(locked(folder, fcntl.LOCK_SH))
        if (folder / _LISTING).read_bytes() == _listing(folder).encode():
            folder.touch()
            held.enter_context(lock.pop_all())
            return True
    return False


def _listing(folder: Path) -> str:
    files = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.name != _LISTING}
    return json.dumps({name: [file.st_size, file.st_mtime_ns] for name, file in files.items()})


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def _make_room(root: Path, room: int) -> bool:
    """Remove the least recently used folders, until the rest take no more than `room`."""
    sizes = {}
    for folder in root.iterdir():
        with suppress(OSError):  # another run may be removing it
            sizes[folder.stat().st_mtime, folder] = _size(folder)
    total = sum(sizes.values())
    for (_, folder), size in sorted(sizes.items()):
        if total > room >= 0 and _remove_unless_in_use(folder):
            total -= size
    return total <= room


def _remove_unless_in_use(folder: Path) -> bool:
    with suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        shutil.rmtree(folder)
        return True
    return False


def _moved(new: Path, folder: Path) -> bool:
    with suppress(OSError):  # another run made it first
        new.rename(folder)
        return True
    return False
