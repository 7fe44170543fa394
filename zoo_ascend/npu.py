"""An Ascend card, through PyPTO's own launch path. This has not run on hardware."""

import importlib
import os
import time
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import torch

from zoo_ascend.building import build_folder, compile_log, compiling
from zoo_ascend.graph.adapter import kernels
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.diagnosis import logs_of, reason_from
from zoo_ascend.platform import Platform
from zoo_core.errors import KernelError, ZooError, first_line
from zoo_core.plugin.kernel import Jit

STAND_IN = "npu-stand-in"
"""The platform's name when its card is zoo's stand-in, so that no report can claim a real one."""


def missing_for_npu() -> list[str]:
    """What a real card needs, and this machine lacks."""
    missing = []
    if not os.environ.get("ASCEND_HOME_PATH"):
        missing.append("CANN (ASCEND_HOME_PATH is not set; source CANN's set_env.sh)")
    try:
        if not _torch_npu().is_available() or stand_in():
            missing.append("an Ascend card (torch-npu sees none)")
    except (ImportError, OSError, RuntimeError) as error:
        missing.append(f"torch-npu ({first_line(error)})")
    return missing


def require_a_card() -> None:
    if missing := missing_for_npu():
        raise ZooError(
            f"platform npu needs an Ascend card. Missing: {'; '.join(missing)}. "
            "Platform emu runs the same kernels with no card."
        )


def card_name(index: int) -> str | None:
    with suppress(RuntimeError, AssertionError):  # opening the card then says what is wrong
        return str(_torch_npu().get_device_name(index))
    return None


def stand_in() -> Any:
    """The stand-in card's `Launches`, if this process has it."""
    return getattr(getattr(torch, "npu", None), "zoo_stand_in", None)


def _torch_npu() -> Any:
    return importlib.import_module("torch_npu").npu


class Npu(Platform):
    name, is_card = "npu", True

    # PyPTO's state and the card's context belong to the process.
    _compiled: ClassVar[WeakKeyDictionary[Jit, set[str]]] = WeakKeyDictionary()
    _failure: ClassVar[str | None] = None
    _index_in_use: ClassVar[int | None] = None

    def __init__(self, index: int) -> None:
        if launches := stand_in():
            self.name, launches.as_a_card = STAND_IN, True
        else:
            require_a_card()
        self._npu = _torch_npu()
        if not 0 <= index < (cards := self._npu.device_count()):
            have = "the stand-in has" if launches else "this machine has"
            raise ZooError(f"there is no device {index}: {have} {cards} devices")
        self._index = index
        self._require_the_only_card()
        self._npu.set_device(index)
        self.device = torch.device(f"npu:{index}")
        build_folder()  # before any other rank starts

    def run(self, call: Call, checks: bool = False) -> None:
        """A launch only queues the kernel. With `checks` it also waits, so a fault is its own."""
        self.check_alive()
        self._require_on_the_card(call)
        self._require_the_only_card()
        Npu._index_in_use = self._index
        self._npu.set_device(self._index)  # each thread has its own current device
        compiled = self._compiled.get(call.kernel.jit) or self._compiled.setdefault(
            call.kernel.jit, set()
        )
        is_new = call.specialisation not in compiled
        # The card's context cannot cross a fork, so this compile alone stays in the process.
        with compiling() if is_new else nullcontext():
            try:
                kernels.launch_on_card(call.kernel, call.tensors, call.options)
                failure = None
            except Exception as error:  # PyPTO's own errors have no other base in common
                failure = error
        if failure:
            reason = reason_from(str(failure), logs_of(os.getpid(), compile_log()))
            verb = "compile" if is_new else "launch"
            raise ZooError(self._give_up(f"PyPTO could not {verb} {_named(call)}", reason))
        compiled.add(call.specialisation)
        if checks:
            self._wait_for(_named(call))

    def synchronize(self) -> None:
        self._wait_for("a kernel")

    @property
    def failure(self) -> str | None:
        return Npu._failure

    def free_memory(self) -> int:
        kept = self._npu.memory_reserved(self._index) - self._npu.memory_allocated(self._index)
        return int(self._npu.mem_get_info(self._index)[0] + kept)  # torch reuses what it has kept

    def total_memory(self) -> int:
        return int(self._npu.mem_get_info(self._index)[1])

    def microseconds(self, call: Call, repeats: int = 20) -> float | None:
        """The mean time of a launch, after one that compiles it. Meta tensors become zeros.

        The stand-in's time would be the emulator's, so there it is None.
        """
        tensors = [
            torch.zeros_like(t, device=self.device) if t.is_meta else self.place(t)
            for t in call.tensors
        ]
        placed = replace(call, tensors=tensors)
        self.run(placed, checks=True)
        if self.name == STAND_IN:
            return None
        started = time.perf_counter()
        for _ in range(repeats):
            self.run(placed)
        self._wait_for(_named(call))
        return (time.perf_counter() - started) / repeats * 1e6

    def _require_the_only_card(self) -> None:
        if Npu._index_in_use not in (None, self._index):
            raise ZooError(
                f"this process has launched kernels on device {Npu._index_in_use}, where PyPTO "
                f"keeps its streams and compiled kernels: use device {self._index} from "
                "another process"
            )

    def _require_on_the_card(self, call: Call) -> None:
        for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True):
            if tensor.device != self.device:
                raise ZooError(
                    f"argument {parameter.name} of {_named(call)} is on {tensor.device}, "
                    f"but platform {self.name} needs it on {self.device}"
                )

    def _wait_for(self, work: str) -> None:
        try:
            self._npu.synchronize(self._index)
        except RuntimeError as error:
            message = self._give_up(f"{work} faulted", reason_from(str(error), ""))
            raise KernelError(message) from error

    def _give_up(self, what: str, reason: str) -> str:
        """Neither PyPTO after an error, nor a card after a fault, can be trusted again."""
        message = f"{what} on device {self._index} of {self.name}: {reason}"
        Npu._failure = Npu._failure or message
        return message


def _named(call: Call) -> str:
    return f"kernel {call.signature.name} ({call.signature.source})"
