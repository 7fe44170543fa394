"""Build the library that PyPTO's interpreter computes with, once per torch and pypto."""

import os
import platform
import shlex
import shutil
import subprocess
from pathlib import Path

import torch
from filelock import FileLock

from zoo_core.ascend.graph.adapter import process, release
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.host.cache import cache_dir, scratch_dir

_LIBRARY = "libtile_fwk_calculator.so"
_BUILD_TIMEOUT_SECONDS = 1800


def find_compiler(needed_for: str, command: str = "g++") -> list[str]:
    words = shlex.split(command)
    if not words or not shutil.which(words[0]):
        raise ZooError(
            f"{needed_for} needs a C++ compiler, and {command} was not found. "
            "Platform emu needs none."
        )
    return words


def calculator_library() -> Path:
    key = f"pypto-{release.version()}-torch-{torch.__version__}-{platform.machine()}"
    library = cache_dir(f"calculator/{key}") / _LIBRARY
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            _build(library)
    return library


def _build(library: Path) -> None:
    compiler = find_compiler("platform sim", os.environ.get("CXX") or "g++")
    progress.notice("Building the calculator for PyPTO's interpreter: about a minute, once")
    sources, headers = process.calculator_sources()
    torch_root = Path(torch.__file__).parent
    includes = [
        torch_root / "include",
        torch_root / "include/torch/csrc/api/include",
        *headers,
    ]
    with scratch_dir() as folder:
        # PyPTO's own CMake project asks for C++17, which torch 2.14's headers refuse.
        command = [
            *compiler,
            *("-std=c++20", "-O1", "-shared", "-fPIC", "-w", "-D__DEVICE__"),
            f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
            *(f"-isystem{path}" for path in includes),
            *map(str, sources),
            *(f"-L{torch_root / 'lib'}", f"-L{process.LIBRARIES}"),
            *("-Wl,--no-as-needed", "-ltorch_cpu", "-lc10", "-lc_sec"),
            *("-o", str(folder / _LIBRARY)),
        ]
        try:
            build = subprocess.run(
                command, capture_output=True, errors="replace", timeout=_BUILD_TIMEOUT_SECONDS
            )
        except subprocess.TimeoutExpired as error:
            raise ZooError(f"the calculator did not build within {error.timeout:g} s") from error
        if build.returncode:
            lines = build.stderr.splitlines() or [f"exit status {build.returncode}"]
            reason = next((line for line in lines if "error" in line), lines[-1])
            raise ZooError(f"could not build the calculator for PyPTO's interpreter: {reason}")
        (folder / _LIBRARY).replace(library)
