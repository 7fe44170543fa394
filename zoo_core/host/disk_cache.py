"""The disk cache: folders that are slow to make, kept between runs under a limit on their size.

An entry is a folder in `kept/`, named by the hash of its key. Its manifest lists the files that zoo
put there, and nothing else is ever removed. A run holds a shared lock on each entry that it uses.
"""

import fcntl
import hashlib
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pydantic

from zoo_core.errors import ZooError
from zoo_core.host.cache import cache_dir, locked, scratch_dir, writing_to_the_cache

_FORMAT_VERSION = 2  # version 1 had times in place of checksums. Its entries are only evicted.
_DEFAULT_LIMIT = "20GB"
_MANIFEST = "kept.json"
_USAGE = ".zoo-usage"
_BLOCK_BYTES = 4096
_FULL_AFTER_EVICTION = 0.9  # so that a full cache is not scanned for every new entry

_Manifest = dict[str, tuple[int, int]]  # each file's size and CRC-32
_MANIFESTS = pydantic.TypeAdapter(_Manifest)


@contextmanager
def cached(key: object, make: Callable[[Path], None]) -> Iterator[Path]:
    """A folder that `make` filled, now or in an earlier run with an equal `repr(key)`.

    The key must hold all that the contents depend on. A folder that has changed is made again.
    """
    folder, limit = _entry(key), _limit()
    with ExitStack() as held:
        held.callback(_enforce, folder.parent, limit)  # last, when this entry is no longer in use
        if not _opened(folder, held):
            new = held.enter_context(scratch_dir()) / "new"
            with writing_to_the_cache():
                new.mkdir()
                make(new)
                files = [path for path in new.rglob("*") if path.is_file()]
                manifest = {str(path.relative_to(new)): _fingerprint(path) for path in files}
                (new / _MANIFEST).write_bytes(_MANIFESTS.dump_json(manifest))
            held.enter_context(locked(new, fcntl.LOCK_SH))
            if not _added(new, folder, manifest, limit):
                folder = new
        yield folder


@contextmanager
def if_cached(key: object) -> Iterator[Path | None]:
    """The folder that `cached` would give, if it need not be made."""
    with ExitStack() as held:
        folder = _entry(key)
        yield folder if _opened(folder, held) else None


def _entry(key: object) -> Path:
    return cache_dir("kept") / hashlib.sha256(repr((_FORMAT_VERSION, key)).encode()).hexdigest()


def _limit() -> int:
    text = os.environ.get("ZOO_CACHE_LIMIT") or _DEFAULT_LIMIT
    try:
        return pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text)
    except pydantic.ValidationError as error:
        raise ZooError(f"ZOO_CACHE_LIMIT must be a size such as 20GB, not {text!r}") from error


def _fingerprint(path: Path) -> tuple[int, int]:
    checksum = 0
    with path.open("rb") as file:
        while piece := file.read(2**18):
            checksum = zlib.crc32(piece, checksum)
        return file.tell(), checksum


def _manifest(folder: Path) -> _Manifest:
    """Empty if the folder is not an entry."""
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", folder.name) and not folder.is_symlink():
            return _MANIFESTS.validate_json((folder / _MANIFEST).read_bytes())
    return {}


def _size(manifest: _Manifest) -> int:
    """The folder and its manifest take a block each, which is most of a small entry."""
    return 2 * _BLOCK_BYTES + sum(size + -size % _BLOCK_BYTES for size, _ in manifest.values())


def _opened(folder: Path, held: ExitStack) -> bool:
    with suppress(OSError), ExitStack() as lock:
        lock.enter_context(locked(folder, fcntl.LOCK_SH))
        manifest = _manifest(folder)
        if manifest and all(_fingerprint(folder / name) == was for name, was in manifest.items()):
            held.enter_context(lock.pop_all())
            with suppress(OSError):  # a read-only entry is still good
                os.utime(folder)
            return True
    return False


def _added(new: Path, folder: Path, manifest: _Manifest, limit: int) -> bool:
    """Whether `new` became the entry. It may be too large, or another run may have been first."""
    if (size := _size(manifest)) > limit:
        return False
    with suppress(OSError), _usage(folder.parent) as usage:
        if folder.exists() and _removed(folder, {*_manifest(folder), *manifest}):
            usage.scan()
        if usage.make_room(size, limit):
            new.rename(folder)
            usage.total += size
            return True
    return False


def _enforce(root: Path, limit: int) -> None:
    with suppress(OSError), _usage(root) as usage:
        usage.make_room(0, limit)


def _removed(folder: Path, names: Iterable[str]) -> bool:
    """Remove the named files, unless the entry is in use, and the folders that they leave empty."""
    if folder.is_symlink():
        return False
    with suppress(OSError), locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        files = {folder / name for name in names}
        ours = files | {parent for file in files for parent in file.parents}
        for path in sorted(ours.intersection(folder.rglob("*")), reverse=True):
            with suppress(OSError):
                path.unlink() if path in files else path.rmdir()
        (folder / _MANIFEST).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()
        return True
    return False


class _Usage:
    """The bytes that all entries take."""

    def __init__(self, root: Path) -> None:
        self.root, self.total = root, 0

    def scan(self) -> dict[Path, _Manifest]:
        entries = {path: found for path in self.root.iterdir() if (found := _manifest(path))}
        self.total = sum(map(_size, entries.values()))
        return entries

    def make_room(self, size: int, limit: int) -> bool:
        """Evict any entry that is itself past the limit, and then the least recently used."""
        if self.total + size > limit:
            entries = self.scan()
            for path in sorted(entries, key=lambda p: (_size(entries[p]) <= limit, _used(p))):
                if self.total + size <= _FULL_AFTER_EVICTION * limit:
                    break
                if _removed(path, entries[path]):
                    self.total -= _size(entries[path])
        return self.total + size <= limit


def _used(path: Path) -> int:
    return path.stat().st_mtime_ns


@contextmanager
def _usage(root: Path) -> Iterator[_Usage]:
    """One run at a time has it. The stored total holds until someone else changes `root`."""
    with (root / _USAGE).open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        usage, stored = _Usage(root), re.fullmatch(rb"(\d+) at (\d+)\n", file.read())
        if stored and int(stored[2]) == _used(root):
            usage.total = int(stored[1])
        else:
            usage.scan()
        file.truncate(0)
        yield usage
        file.write(b"%d at %d\n" % (usage.total, _used(root)))
