"""Files that the user asks zoo to write. Only an earlier file of the same kind is replaced."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zoo_core.errors import ZooError

_LARGEST_BYTES = 2**28


@dataclass(frozen=True)
class OutputFile:
    path: Path
    option: str
    """The flag that names it, such as --report."""
    signature: bytes
    """A regular expression that every file of this kind matches, whichever release wrote it."""

    def check(self) -> None:
        """Call it before the work, so that none is wasted."""
        try:
            if self.path.is_dir():
                raise ZooError(f"{self.option} needs a file, and {self.path} is a folder")
            if self._is_a_device():
                return
            tempfile.TemporaryFile(dir=self.path.resolve().parent).close()
            size = self.path.stat().st_size if self.path.exists() else 0
            if size and (
                size > _LARGEST_BYTES or not re.search(self.signature, self.path.read_bytes())
            ):
                raise ZooError(
                    f"{self.path} was not written by {self.option}, so it is left as it is. "
                    "Remove it, or name another file."
                )
        except OSError as error:
            raise self._unwritable(error) from error

    def write(self, content: bytes) -> None:
        """A full disk or an interrupt leaves the earlier file whole."""
        self.check()
        try:
            if self._is_a_device():
                self.path.write_bytes(content)
                return
            target = self.path.resolve()
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=".zoo-") as folder:
                (new := Path(folder, "new")).write_bytes(content)
                with suppress(FileNotFoundError):
                    shutil.copymode(target, new)
                os.replace(new, target)
        except OSError as error:
            raise self._unwritable(error) from error

    def _is_a_device(self) -> bool:
        """Such as /dev/null or a pipe, which cannot be replaced."""
        return self.path.exists() and not self.path.is_file()

    def _unwritable(self, error: OSError) -> ZooError:
        return ZooError(
            f"cannot write the {self.option.strip('-')} {self.path}: {error.strerror}. "
            f"Name another file with {self.option}."
        )
