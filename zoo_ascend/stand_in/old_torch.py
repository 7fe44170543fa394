"""torch 2.9 takes a new device's guard and hooks only from C++, and later ones from Python."""

import ctypes
from pathlib import Path
from types import ModuleType

import torch
from torch.utils import backend_registration

from zoo_ascend.native import torch_library


def set_up_on_torch_2_9(name: str, module: ModuleType) -> None:
    library = torch_library(
        "stand-in-1",
        "libdevice.so",
        [str(Path(__file__).with_suffix(".cpp"))],
        what="the stand-in card's device",
        takes="a few seconds",
        needed_for="the stand-in card on torch 2.9",
    )
    backend_registration.rename_privateuse1_backend(name)
    backend_registration.generate_methods_for_privateuse1_backend()
    torch._register_device_module(name, module)  # type: ignore[no-untyped-call]
    ctypes.CDLL(str(library)).register_device()
