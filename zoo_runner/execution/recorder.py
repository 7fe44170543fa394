"""The one place that sees a forward pass: its launches, its collectives and its torch calls."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_core.plugin.ranks import Ranks, all_reduce_
from zoo_runner.execution.fusion import Edges, Launch, fuse_stages, launch_starts, parts_of
from zoo_runner.execution.token_dispatcher import all_to_all_, among_equal_groups

ALL_TO_ALL = "all-to-all"
_MOST_OPS = 48  # bounds a compile, and the weights that queued launches keep in memory

_READS_NO_VALUE = {
    *("__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"),
    *("storage_offset", "untyped_storage", "is_floating_point", "empty_like", "zeros_like"),
    *("chunk", "narrow", "split", "squeeze", "unflatten", "unsqueeze", "view", "view_as"),
}
_VIEWS_IF_CONTIGUOUS = {"contiguous", "flatten", "reshape"}
_READS_ON_THE_HOST = {
    *("tolist", "item", "numpy", "cpu", "equal", "nonzero", "masked_select", "unique"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"),
}
_UPLOADS = {"tensor", "as_tensor", "new_tensor", "asarray"}
_RESHAPES_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "set_"}


@dataclass
class TorchCall:
    """A call of a torch function. A collective is one, of `all_reduce_` or `all_to_all_`."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    result: Any = None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", "")

    @property
    def tensors(self) -> list[Tensor]:
        return [*tensors_in((self.args, self.kwargs))]

    @property
    def touches_values(self) -> bool:
        if self.name == "__getitem__":
            return self._is_indexed_by(Tensor, list)
        if self.name in _VIEWS_IF_CONTIGUOUS:
            return not self.args[0].is_contiguous()
        return self.name not in _READS_NO_VALUE

    @property
    def writes(self) -> bool:
        """Also `data_ptr`, through which a collective may write."""
        in_place = self.name.endswith("_") and not self.name.endswith("__")
        return (
            in_place or self.name.startswith(("__i", "__set", "data_ptr")) or "out" in self.kwargs
        )

    @property
    def obstacle(self) -> str | None:
        """Why a captured graph cannot hold this call, if it cannot."""
        if (name := self.name) in _READS_ON_THE_HOST:
            return f"reads a tensor on the host ({name})"
        if name in _RESHAPES_IN_PLACE:
            return f"changes a tensor's shape in place ({name})"
        if name in ("__getitem__", "__setitem__"):
            uploads = self._is_indexed_by(list, range)
        elif name == "to":
            devices = (isinstance(argument, torch.device | str) for argument in self.args)
            uploads = "device" in self.kwargs or any(devices)
        else:
            uploads = name in _UPLOADS
        return f"uploads values without Step.table ({name})" if uploads else None

    def _is_indexed_by(self, *kinds: type) -> bool:
        index = self.args[1] if isinstance(self.args[1], tuple) else (self.args[1],)
        return any(isinstance(part, kinds) for part in index)


Event = Launch | TorchCall


@dataclass(frozen=True)
class Collective:
    """An all-reduce or an all-to-all."""

    op: str  # sum, max or all-to-all
    bytes: int  # of one rank's tensor; or that it sends to the others or receives, if that is more
    ranks: int
    stride: int = 1  # between the numbers of those ranks


def launches_in(events: Iterable[Event]) -> list[Launch]:
    return [event for event in events if not isinstance(event, TorchCall)]


def collectives_in(events: Iterable[Event], ranks: Ranks) -> list[Collective]:
    collectives, groups = [], ranks.groups
    for call in (event for event in events if isinstance(event, TorchCall)):
        if call.function is all_reduce_:
            tensor, how, by = call.args
            among = ranks.everyone if by is groups.reduce else ranks
            collectives.append(Collective(how, tensor.nbytes, among.count))
        elif call.function is all_to_all_:
            out, _, *splits, _ = call.args
            rows = max(sum(own) - own[groups.index] for own in splits)
            size = rows * out.shape[1:].numel() * out.element_size()
            collectives.append(Collective(ALL_TO_ALL, size, groups.count, ranks.count))
    return collectives


def variants_in(events: Iterable[Event]) -> set[Hashable]:
    """The ops that run, fused or not, each as PyPTO would specialise it."""
    calls = (call for launch in launches_in(events) for _, call in parts_of(*launch))
    return {(call.kernel, call.specialisation) for call in calls}


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


class Recorder(TorchFunctionMode):
    """Stands between a runner and its platform, and reports events in the order that they run.

    In a fused stage, launches wait in a queue until its layer ends or a torch call needs them.
    """

    def __init__(
        self, execute: Callable[[str, Call], None], edges: Edges, *, skips_collectives: bool
    ) -> None:
        super().__init__()
        self._execute, self._skips_collectives = execute, skips_collectives
        self._edges = edges
        self._listener: Callable[[Event], None] | None = None
        self._stage: str | None = None
        self._joins_stages = False
        self._queue: list[Launch] = []
        self._queued_stages: list[str] = []
        self._queued_buffers: set[object] = set()

    @contextmanager
    def recording(self, listener: Callable[[Event], None]) -> Iterator[None]:
        """Pass each event to `listener`, such as a list's `append`, once it has run."""
        self._listener = listener
        try:
            with self:
                yield
        finally:
            self._listener = None

    @contextmanager
    def fusing(self, stage: str) -> Iterator[None]:
        if self._stage is not None:  # a stage within a stage joins it
            yield
            return
        self._stage = stage
        try:
            with self.joining_stages():
                yield
        finally:
            self._stage = None

    @contextmanager
    def joining_stages(self) -> Iterator[None]:
        """The launches of the stages within it wait until it ends, so stages may share a kernel."""
        if self._joins_stages:
            yield
            return
        self._joins_stages = True
        try:
            with nullcontext() if self._listener else self:
                yield
            self.flush()
        finally:
            self._joins_stages = False
            self._queue, self._queued_stages, self._queued_buffers = [], [], set()

    def launch(self, name: str, call: Call) -> None:
        with DisableTorchFunction():  # the emulator's own torch calls are part of the launch
            if self._stage is None or not call.kernel.op:
                self.flush()
                self._run(name, call)
                return
            if any(_repeats(call, c) for _, c in self._queue):
                self.flush()
            elif len(self._queue) == _MOST_OPS:
                # A cut among the experts would begin a launch with a loop bound, which races.
                self.flush(launch_starts(self._queue)[-1] or None)
            self._queue.append((name, call))
            self._queued_stages.append(self._stage)
            self._queued_buffers.update(tensor.untyped_storage() for tensor in call.tensors)

    def flush(self, count: int | None = None) -> None:
        """Run the first `count` launches of the queue, or all."""
        queue, stages = self._queue[:count], self._queued_stages[:count]
        del self._queue[:count], self._queued_stages[:count]
        self._queued_buffers = {t.untyped_storage() for _, c in self._queue for t in c.tensors}
        if queue:
            with DisableTorchFunction():
                for launch in fuse_stages(stages, queue, self._edges):
                    self._run(*launch)

    def _run(self, name: str, call: Call) -> None:
        self._execute(name, call)
        if self._listener:
            self._listener((name, call))

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = TorchCall(function, args, kwargs or {})
        if self._queue and self._needs_the_queue(call):
            self.flush()
        if function is all_to_all_ and self._skips_collectives:
            among_equal_groups(*args[:-1])
        elif not (function is all_reduce_ and self._skips_collectives):
            call.result = call.run()
        if self._listener:
            self._listener(call)
        return call.result

    def _needs_the_queue(self, call: TorchCall) -> bool:
        if not call.touches_values:
            return False
        shared = {tensor.untyped_storage() for tensor in call.tensors} & self._queued_buffers
        if not shared or call.writes:
            return bool(shared)
        return any(
            queued.tensors[index].untyped_storage() in shared
            for _, queued in self._queue
            for index in trace(queued).written_arguments()
        )


def _repeats(call: Call, earlier: Call) -> bool:
    """Whether only the tables differ, as in a runner's loop. Each count of its iterations would
    otherwise be another kernel to compile.
    """
    pairs = zip(call.tensors, earlier.tensors, strict=True)
    return call.kernel == earlier.kernel and all(a is b or a.dtype == torch.int32 for a, b in pairs)
