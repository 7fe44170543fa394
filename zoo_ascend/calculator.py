"""Build the library that PyPTO's interpreter computes with, once per torch and pypto."""

from pathlib import Path

from zoo_ascend.graph.adapter import history, process, release
from zoo_ascend.native import torch_library


def calculator_library() -> Path:
    sources, headers = process.calculator_sources()
    flags = [
        *("-D__DEVICE__", *(f"-isystem{folder}" for folder in headers)),
        *(*map(str, sources), f"-L{process.LIBRARIES}", "-lc_sec"),
    ]
    return torch_library(
        f"pypto-{release.version()}-{history.INSTALLED}",
        "libtile_fwk_calculator.so",
        flags,
        what="the calculator for PyPTO's interpreter",
        takes="about a minute",
        needed_for="platform sim",
    )
