"""Precompile the standard headers that PyPTO's generated control flow includes.

PyPTO runs g++ on a few short files for every kernel, and three quarters of that time is headers.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from zoo_ascend.native import find_compiler
from zoo_core.host.cache import cache_dir, scratch_dir

_HEADER = "#include <atomic>\n#include <vector>\n"
# g++ uses a precompiled header only under the flags that built it, and otherwise reads the source.
_FLAGS = ["-fPIC", "-fno-stack-protector", "-O2"]
_FLAGS += ["-mno-sse2", "-mno-sse"] if platform.machine() == "x86_64" else ["-mgeneral-regs-only"]


def precompiled_header(needed_for: str) -> Path | None:
    """Built once for each g++. None if it cannot be: a compile then reports what is wrong."""
    compiler = _compiler(needed_for)
    key = hashlib.sha256(f"{compiler} {os.stat(compiler).st_mtime_ns}".encode()).hexdigest()[:16]
    folder = cache_dir("headers") / key
    if not folder.exists():
        with suppress(OSError, subprocess.CalledProcessError), scratch_dir() as scratch:
            (built := scratch / key).mkdir()
            (built / "standard.h").write_text(_HEADER)
            command = [compiler, *_FLAGS, "-x", "c++-header", "standard.h"]
            subprocess.run(command, cwd=built, capture_output=True, check=True)
            built.rename(folder)
    return folder / "standard.h" if folder.exists() else None


def use_header(header: Path | None, folder: Path) -> None:
    """In a child: have PyPTO find a g++ in `folder` that includes the header first."""
    if header:
        write_compiler(header, folder)
        os.environ["PATH"] = f"{os.environ['TILE_FWK_OUTPUT_DIR']}:{os.environ.get('PATH', '')}"


def write_compiler(header: Path, folder: Path) -> None:
    command = shlex.join([_compiler("compiling"), "-include", str(header)])
    (folder / "g++").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "g++").chmod(0o755)


def _compiler(needed_for: str) -> str:
    return os.path.abspath(shutil.which(find_compiler(needed_for)[0]) or "g++")
