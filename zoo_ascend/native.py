"""Build a C++ library, and keep it in the cache folder."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from filelock import FileLock

from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.host.cache import cache_dir, scratch_dir, writing_to_the_cache

_BUILD_TIMEOUT_SECONDS = 1800


def find_compiler(needed_for: str, command: str = "g++") -> list[str]:
    words = shlex.split(command)
    if not words or not shutil.which(words[0]):
        raise ZooError(
            f"{needed_for} needs a C++ compiler, and {command} was not found. "
            "Platform emu needs none."
        )
    return words


def torch_library(
    key: str, name: str, arguments: Sequence[str], *, what: str, takes: str, needed_for: str
) -> Path:
    """It is built once for each `key` and torch. `arguments` has the sources, and their flags."""
    root = Path(torch.__file__).parent
    if not (root / "include/ATen").exists():  # conda keeps them with the environment's own
        root = Path(sys.prefix)
    with_torch = [
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{root / path}" for path in ("include", "include/torch/csrc/api/include")),
        *("-Wl,--no-as-needed", *arguments, f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]
    key = f"{key}-torch-{torch.__version__}"
    return native_library(key, name, with_torch, what=what, takes=takes, needed_for=needed_for)


def native_library(
    key: str, name: str, arguments: Sequence[str], *, what: str, needed_for: str, takes: str = ""
) -> Path:
    """It is built once for each `key`. If that `takes` a while, the user is told so."""
    library = cache_dir(f"calculator/{key}-{platform.machine()}") / name
    if library.exists():
        return library
    with writing_to_the_cache(), FileLock(library.with_suffix(".lock")):
        if not library.exists():
            compiler = find_compiler(needed_for, os.environ.get("CXX") or "g++")
            if takes:
                progress.notice(f"Building {what}: {takes}, once")
            _build(compiler, arguments, library, what)
    return library


def _build(compiler: list[str], arguments: Sequence[str], library: Path, what: str) -> None:
    with scratch_dir() as folder:
        command = [
            *compiler,
            *("-std=c++20", "-O1", "-shared", "-fPIC", "-w"),  # torch 2.14 refuses C++17
            *(*arguments, "-o", str(folder / library.name)),
        ]
        try:
            build = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_BUILD_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            raise ZooError(f"{what} did not build within {error.timeout:g} s") from error
        if build.returncode:
            lines = build.stderr.splitlines() or [f"exit status {build.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[-1])
            raise ZooError(f"could not build {what}: {reason}")
        (folder / library.name).replace(library)
