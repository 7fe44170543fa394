"""A forward pass that is captured once on fixed memory, and replayed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from zoo_ascend.platform import Platform
from zoo_core.errors import ZooError, first_line
from zoo_runner.execution.recorder import Event, TorchCall, tensors_in, variants_in
from zoo_runner.execution.worker import Outputs


class CapturedGraph(ABC):
    """It is first shown each event of an ordinary run of the pass, and then captures the pass."""

    outputs: Outputs
    nbytes = 0
    """The memory that this graph alone keeps in use."""

    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        # A dry run sees only one layer of each kind. These cover them all.
        self.obstacle: str | None = None
        self.variants: set[Hashable] = set()

    def note(self, event: Event) -> None:
        self.variants |= variants_in([event])
        if isinstance(event, TorchCall):
            self.obstacle = self.obstacle or event.obstacle

    @abstractmethod
    def capture(self, forward: Callable[[], Outputs]) -> None:
        """Nothing is computed."""

    @abstractmethod
    def replay(self) -> None:
        """It writes to `outputs`."""


class HostGraph(CapturedGraph):
    """As a card's graph does, it repeats launches and torch's ops, and no Python around them."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._tape: list[Callable[[], object]] = []

    def note(self, event: Event) -> None:
        super().note(event)
        if not isinstance(event, TorchCall):
            self._tape.append(partial(self._platform.run, event[1]))
            return
        given, made = event.tensors, [*tensors_in(event.result)]
        if event.result is None or any(tensor is argument for tensor in made for argument in given):
            self._tape.append(event.run)  # it works in place
        elif made and _memory(made[0]) not in map(_memory, given):  # a view needs no repeating
            self.nbytes += sum(tensor.nbytes for tensor in made)
            if "empty" not in event.name:
                self._tape.append(partial(_refill, event))

    def capture(self, forward: Callable[[], Outputs]) -> None:
        """The events that it has noted are the graph."""

    def replay(self) -> None:
        for work in self._tape:
            work()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refill(call: TorchCall) -> None:
    for tensor, values in zip(tensors_in(call.result), tensors_in(call.run()), strict=True):
        tensor.copy_(values)


class CardGraph(CapturedGraph):
    """torch-npu's graph. All the graphs of one `pool` share the memory of their activations."""

    def __init__(self, platform: Platform, pool: object) -> None:
        super().__init__(platform)
        self._pool = pool
        self._read: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def note(self, event: Event) -> None:
        super().note(event)
        tensors = event.tensors if isinstance(event, TorchCall) else event[1].tensors
        self._read.update({id(tensor): tensor for tensor in tensors})

    def capture(self, forward: Callable[[], Outputs]) -> None:
        # The graph knows only addresses. What outlived the run, such as a cached RoPE table, must
        # therefore outlive the graph too.
        self._constants = [*self._read.values()]
        self._graph = npu().NPUGraph()
        try:
            with npu().device(self._platform.device), npu().graph(self._graph, pool=self._pool):
                self.outputs = forward()
        except (RuntimeError, ZooError) as error:
            raise ZooError(
                f"a decode step could not be captured in a graph: {first_line(error)}. "
                "--enforce-eager runs without graphs."
            ) from error
        self.nbytes = 2 * sum(tensor.nbytes for tensor in tensors_in(self.outputs))

    def replay(self) -> None:
        self._platform.check_alive()
        with npu().device(self._platform.device):
            self._graph.replay()


def npu() -> Any:
    return torch.get_device_module("npu")
