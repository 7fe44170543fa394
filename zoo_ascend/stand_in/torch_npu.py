"""The module `torch_npu`, and its `npu`, which is also `torch.npu`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch

from zoo_ascend.stand_in import ops
from zoo_ascend.stand_in.memory import CURRENT, DEVICES, device_index
from zoo_ascend.stand_in.stream import STREAM, Work
from zoo_core.errors import ZooError
from zoo_core.host.resources import available_memory
from zoo_core.ops.chip import MEMORY_BYTES

_SOC_VERSION = 220  # torch-npu's number for the 910B1


class NotOnTheStandIn(ZooError, AttributeError):
    """Also an AttributeError, so that `hasattr` says no."""


class _Module(ModuleType):
    def __getattr__(self, name: str) -> Any:
        raise NotOnTheStandIn(
            f"zoo's stand-in card has no {self.__name__}.{name}. "
            f"Of torch-npu's ops it has {', '.join(sorted(ops.OPS))}."
        )


class Stream:
    """All work is done in the order of its submission, so no stream ever has to wait."""

    npu_stream = 0

    def __init__(self, device: object = None, priority: int = 0) -> None:
        self.device = torch.device("npu", CURRENT.index)

    def synchronize(self) -> None:
        STREAM.synchronise("synchronize()")

    def wait_stream(self, other: "Stream") -> None: ...

    def wait_event(self, event: "Event") -> None: ...


class Event:
    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._recorded = 0.0

    def record(self, stream: Stream | None = None) -> None:
        self._recorded = time.perf_counter()

    def synchronize(self) -> None:
        STREAM.synchronise("synchronize()")

    def wait(self, stream: Stream | None = None) -> None: ...

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "Event") -> float:
        """The host's milliseconds, which say nothing about a card's."""
        return (end._recorded - self._recorded) * 1e3


class NPUGraph:
    """As on a card, captured work runs only when it is replayed, and on the same memory."""

    def __init__(self) -> None:
        self._work: list[Work] = []

    def capture_begin(self, *_: object, **__: object) -> None:
        if STREAM.captured is not None:
            raise ZooError("a graph is being captured already")
        STREAM.captured = self._work = []

    def capture_end(self) -> None:
        STREAM.captured = None

    def replay(self) -> None:
        for work in self._work:
            STREAM.submit(work)

    def reset(self) -> None:
        self._work = []


@contextmanager
def graph(npu_graph: NPUGraph, *_: object, **__: object) -> Iterator[None]:
    npu_graph.capture_begin()
    try:
        yield
    finally:
        npu_graph.capture_end()


def set_device(device: int | str | torch.device) -> None:
    CURRENT.index = device_index(device)


@contextmanager
def device(device: int | str | torch.device) -> Iterator[None]:
    outer, CURRENT.index = CURRENT.index, device_index(device)
    try:
        yield
    finally:
        CURRENT.index = outer


def mem_get_info(device: object = None) -> tuple[int, int]:
    """The free and the total bytes. The memory is the host's, of which less may be free."""
    return min(available_memory(), MEMORY_BYTES), MEMORY_BYTES


def npu_fusion_attention(*_: object, **__: object) -> NoReturn:
    """transformers imports it with every model, and calls it only for flash_attention_2."""
    raise ZooError(
        "zoo's stand-in card cannot run torch_npu.npu_fusion_attention. "
        'In transformers, choose attn_implementation="sdpa" or "eager".'
    )


def _no_effect(*_: object, **__: object) -> None:
    """For settings that change a card's speed or its use of memory, and none of its results."""


_DEVICE_CALLS = {
    **{member.__name__: member for member in (Stream, Event, NPUGraph, graph)},
    **{member.__name__: member for member in (set_device, device, mem_get_info)},
    **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: 0),
    **dict.fromkeys(["empty_cache", "set_compile_mode", "init", "graph_pool_handle"], _no_effect),
    **dict.fromkeys(["set_device_limit", "set_stream_limit"], _no_effect),
    # Random numbers come from the host's generator.
    **dict.fromkeys(["manual_seed", "manual_seed_all"], torch.default_generator.manual_seed),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    "config": SimpleNamespace(allow_internal_format=True),
    "is_available": lambda: True,
    "is_bf16_supported": lambda *_: True,
    "is_initialized": lambda: True,
    "_is_in_bad_fork": lambda: False,
    "device_count": lambda: DEVICES,
    "current_device": lambda: CURRENT.index,
    "get_device_name": lambda device=None: "zoo's stand-in for an Ascend 910B",
    "get_soc_version": lambda: _SOC_VERSION,
    "get_amp_supported_dtype": lambda: [torch.float16, torch.bfloat16],
    "current_stream": Stream,
    "default_stream": Stream,
    "stream": lambda stream: nullcontext(),
    "synchronize": lambda device=None: STREAM.synchronise("synchronize()"),
    "is_current_stream_capturing": lambda: STREAM.captured is not None,
}


def register_modules(launches: object) -> ModuleType:
    """Make `torch_npu` importable, and return its `npu`."""
    npu = register_module("torch_npu.npu", {**_DEVICE_CALLS, "zoo_stand_in": launches})
    others = {"Format": ops.Format, "npu": npu, "npu_fusion_attention": npu_fusion_attention}
    register_module("torch_npu", {**ops.OPS, **others})
    return npu


def register_module(name: str, members: dict[str, Any]) -> ModuleType:
    module = sys.modules[name] = _Module(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None), __path__=[])
    return module
