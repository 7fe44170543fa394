"""Every use of PyPTO's private names."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pypto
import torch
from pypto import pypto_impl

Kernel = Any


def launch_on_card(
    kernel: Kernel, tensors: Sequence[torch.Tensor], options: Mapping[str, object]
) -> None:
    """Whatever run mode the kernel was made with: in the other one, nothing is computed."""
    with _run_mode(kernel, pypto.RunMode.NPU):
        kernel(*tensors, **options)


def compile_as_a_launch_does(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
    """What PyPTO's launch does in this process, but for the cores' binaries, which need CANN."""
    with _run_mode(kernel, pypto.RunMode.SIM), pypto.options("jit_scope"):
        pypto_impl.Reset()
        kernel.compile(tensors, kernel._cached_signature[0])


@contextmanager
def _run_mode(kernel: Kernel, mode: int) -> Iterator[None]:
    own = kernel._runtime_options
    kernel._runtime_options = {**own, "run_mode": int(mode)}
    try:
        yield
    finally:
        kernel._runtime_options = own


def new_output_folder() -> None:
    """PyPTO keeps the folder of its first compile, whatever TILE_FWK_OUTPUT_DIR says later."""
    pypto_impl.ResetLog("")
