"""An Ascend card, through PyPTO's own launch path. This has not run on hardware."""

import importlib
import os
import time
from dataclasses import replace
from typing import Any

import torch

from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.platform import Platform
from zoo_core.errors import ZooError, first_line
from zoo_core.host.cache import cache_dir


def missing_for_npu() -> list[str]:
    missing = []
    if not os.environ.get("ASCEND_HOME_PATH"):
        missing.append("CANN (ASCEND_HOME_PATH is not set; source CANN's set_env.sh)")
    try:
        if not _torch_npu().is_available():
            missing.append("an Ascend card (torch-npu sees none)")
    except (ImportError, OSError, RuntimeError) as error:
        missing.append(f"torch-npu ({first_line(error)})")
    return missing


def _torch_npu() -> Any:
    return importlib.import_module("torch_npu").npu


class Npu(Platform):
    name = "npu"

    def __init__(self, index: int) -> None:
        if missing := missing_for_npu():
            raise ZooError(
                f"platform npu needs an Ascend card. Missing: {'; '.join(missing)}. "
                "Platform emu runs the same kernels with no card."
            )
        self._npu = _torch_npu()
        if not 0 <= index < (cards := self._npu.device_count()):
            raise ZooError(f"there is no device {index}: this machine has {cards} Ascend cards")
        self._index = index
        self._npu.set_device(index)
        self.device = torch.device(f"npu:{index}")
        # PyPTO compiles into ./output unless told otherwise.
        os.environ.setdefault("TILE_FWK_OUTPUT_DIR", str(cache_dir("npu")))

    def microseconds(self, call: Call, repeats: int = 20) -> float:
        """The mean time of a launch, after one that compiles it. Meta tensors become zeros."""
        tensors = [
            torch.zeros_like(t, device=self.device) if t.is_meta else self.place(t)
            for t in call.tensors
        ]
        placed = replace(call, tensors=tensors)
        self.run(placed)
        self._npu.synchronize()
        started = time.perf_counter()
        for _ in range(repeats):
            self.run(placed)
        self._npu.synchronize()
        return (time.perf_counter() - started) / repeats * 1e6

    def run(self, call: Call, checks: bool = False) -> None:
        # The card's context cannot cross a fork, so this launch alone stays in the process.
        try:
            self._npu.set_device(self._index)
            call.kernel(*call.tensors, **call.options)
        except RuntimeError as error:
            raise ZooError(
                f"kernel {call.signature.name} ({call.signature.source}) failed on "
                f"{self.device}: {first_line(error)}"
            ) from error
