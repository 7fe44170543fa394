"""Work that is recorded once on fixed memory, and replayed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from zoo_ascend.graph.call import Call
from zoo_ascend.platform import Platform
from zoo_core.errors import ZooError, first_line
from zoo_runner.execution.passes.calls import obstacle, tensors_in, variants_in
from zoo_runner.execution.passes.share import Outputs

Work = Callable[[], Outputs]


class Graph(TorchFunctionMode, ABC):
    """First `watch` the work as it runs, then `capture` it. `replay` does it again."""

    outputs: Outputs
    nbytes = 0
    """The memory that this graph alone keeps in use."""

    def __init__(self, platform: Platform) -> None:
        super().__init__()
        self._platform = platform
        # A rehearsal sees only one layer of each kind. These cover all that were watched.
        self.obstacle: str | None = None
        self.variants: set[Hashable] = set()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.obstacle = self.obstacle or obstacle(function.__name__, args, kwargs or {})
        return self._called(partial(function, *args, **kwargs or {}))

    def watch(self, work: Work) -> Outputs:
        with self._seeing_launches(), self:
            self.outputs = work()
        return self.outputs

    @abstractmethod
    def capture(self, work: Work) -> None:
        """Nothing is computed."""

    @abstractmethod
    def replay(self) -> None:
        """It writes to `outputs`."""

    @abstractmethod
    def _called(self, call: "partial[Any]") -> Any:
        """Make a torch call, and return its result."""

    def _launched(self, launch: Callable[[], None]) -> None:
        """A kernel has run."""

    @contextmanager
    def _seeing_launches(self) -> Iterator[None]:
        attributes, run = vars(self._platform), self._platform.run
        before = dict(attributes)

        def seen(call: Call, checks: bool = False) -> None:
            with DisableTorchFunction():  # the emulator's own torch calls are part of the launch
                run(call, checks)
            self.variants |= variants_in(call)
            self._launched(partial(run, call, checks))

        attributes["run"] = seen
        try:
            yield
        finally:
            del attributes["run"]
            attributes.update(before)


class HostGraph(Graph):
    """As a card's graph does, it repeats launches and torch's ops, and no Python around them."""

    def __init__(self, platform: Platform) -> None:
        super().__init__(platform)
        self._tape: list[Callable[[], object]] = []

    def _called(self, call: "partial[Any]") -> Any:
        result = call()
        given, made = [*tensors_in((call.args, call.keywords))], [*tensors_in(result)]
        if result is None or any(tensor is argument for tensor in made for argument in given):
            self._tape.append(call)  # it works in place
        elif made and _memory(made[0]) not in map(_memory, given):  # a view needs no repeating
            self.nbytes += sum(tensor.nbytes for tensor in made)
            if "empty" not in call.func.__name__:
                self._tape.append(partial(_refill, made, call))
        return result

    def _launched(self, launch: Callable[[], None]) -> None:
        self._tape.append(launch)

    def capture(self, work: Work) -> None:
        """Watching has made the record."""

    def replay(self) -> None:
        for work in self._tape:
            work()


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _refill(kept: list[Tensor], compute: Callable[[], object]) -> None:
    for tensor, values in zip(kept, tensors_in(compute()), strict=True):
        tensor.copy_(values)


class CardGraph(Graph):
    """torch-npu's graph. All the graphs of one `pool` share the memory of their activations."""

    def __init__(self, platform: Platform, pool: object) -> None:
        super().__init__(platform)
        self._pool = pool
        self._read: WeakValueDictionary[int, Tensor] = WeakValueDictionary()

    def _called(self, call: "partial[Any]") -> Any:
        self._read.update({id(t): t for t in tensors_in((call.args, call.keywords))})
        return call()

    def capture(self, work: Work) -> None:
        # The graph knows only addresses. What outlived the run, such as a cached RoPE table, must
        # therefore outlive the graph too.
        self._constants = [*self._read.values()]
        self._graph = npu().NPUGraph()
        try:
            with npu().device(self._platform.device), npu().graph(self._graph, pool=self._pool):
                self.outputs = work()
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
