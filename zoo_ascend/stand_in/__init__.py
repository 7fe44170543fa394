"""A stand-in for an Ascend card, on which code that was written for one runs unmodified.

It has four parts: a torch device named "npu" whose memory is the host's, a `torch_npu` module, an
"hccl" backend, and launches that go to the emulator. torch cannot forget a device, so the stand-in
stays for the process.
"""

import os

from zoo_ascend.stand_in import hccl, memory, torch_npu, torchair
from zoo_ascend.stand_in.launches import KernelLog, Launches
from zoo_ascend.stand_in.stream import STREAM

__all__ = ["STREAM", "KernelLog", "Launches", "install"]


def install(checks: bool = False) -> Launches:
    """With `checks`, every launch looks for what would go wrong on a real card."""
    launches = Launches(checks)
    memory.register_device(torch_npu.register_modules(launches))
    torchair.register()
    hccl.register_backend()
    os.environ.setdefault("TILE_FWK_DEVICE_ID", "0")  # where PyPTO's scripts look for their card
    launches.intercept()
    return launches
