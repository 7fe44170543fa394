"""What a forward pass does, found by a dry run, and the key under which its graph is kept.

A runner learns of a step's sequences through `Step.derived`, which also makes every table. So the
functions that it passes there, its *builders*, are enough to follow a later step: they give the
step's tables, and if their results have the same shapes, the rest of the pass is the same too.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from zoo_core.plugin.layout import Part
from zoo_core.plugin.step import Chunk, Derived, Step
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.input_buffers import BufferedStep, InputBuffers
from zoo_runner.execution.recorder import Event, TorchCall, tensors_in
from zoo_runner.execution.worker import Worker


class ForwardTrace(InputBuffers):
    """One run of a dry worker. Its tables stay on the host, where a runner may use their values."""

    def __init__(
        self,
        worker: Worker,
        batch: ForwardBatch,
        earlier: Tensor | None = None,
        *,
        fused: bool,
        joined: bool = True,
    ) -> None:
        super().__init__(torch.device("cpu"), bucketed=batch.bucketed)
        self.tables: list[Tensor] = []
        self._handed_out: list[Tensor] = []
        self.parts: dict[Part, list[Event]] = {}
        """The events of the embedding, of each layer and of the head, in order."""
        self.builders: dict[tuple[int, Hashable], Callable[[], object]] = {}
        """Each under its step's number and its own key, in the order of their first use."""
        self.needs_forward = False
        """Whether the runner looked at the sequences outside a builder."""
        self.is_building = False
        self._worker = worker
        self._steps: list[_TracedStep] = []
        self._steps_in_use = 0
        launch = worker.network.launch
        earlier = None if earlier is None else torch.empty(earlier.shape, device="meta")
        with self.building():
            inputs = worker.prepare(batch, self)
        with launch.fused_stages(fused, joined), launch.recorder.recording(self._note):
            self.hidden = worker.forward(batch, inputs, earlier, self._begin).hidden
        results = (event.result for event in self.events if isinstance(event, TorchCall))
        self._made = {id(tensor): tensor for tensor in tensors_in([self._handed_out, *results])}
        self._constants: dict[int, Tensor] = {}  # keys hold their ids, so they must stay alive

    def _begin(self, part: Part) -> None:
        self._latest = self.parts.setdefault(part, [])

    def _note(self, event: Event) -> None:
        self._latest.append(event)

    @property
    def events(self) -> list[Event]:
        return [event for events in self.parts.values() for event in events]

    @property
    def obstacle(self) -> str | None:
        """Why the pass cannot be captured, if it cannot."""
        calls = (event for event in self.events if isinstance(event, TorchCall))
        return next(filter(None, (call.obstacle for call in calls)), None)

    def key(self, batch: ForwardBatch) -> Hashable:
        """Equal for two passes that differ only in the values of their `tables`.

        Unless it `needs_forward`, `batch` may be any of the same sizes, whose `tables` it leaves.
        """
        if self.needs_forward:
            return self._described(self.events, ())
        self.tables, self._handed_out, self._steps_in_use, events = [], [], 0, list[Event]()
        with self.building(), self._worker.network.launch.recorder.recording(events.append):
            self._worker.prepare(batch, self)
            built = [self._steps[n].derived(key, make) for (n, key), make in self.builders.items()]
        return (*self.builders,), self._described(events, built)

    def _described(self, events: Sequence[Event], built: Sequence[object]) -> Hashable:
        numbers = {id(table): number for number, table in enumerate(self._handed_out)}

        def described(value: object) -> Hashable:
            if isinstance(value, tuple | list):
                return (*map(described, value),)
            if not isinstance(value, Tensor):
                return Step if isinstance(value, Step) else repr(value)
            if id(value) in numbers or id(value) in self._made:
                return numbers.get(id(value)), value.shape
            return id(self._constants.setdefault(id(value), value))

        calls: list[Hashable] = [table.shape for table in self.tables]
        for event in events:
            if not isinstance(event, TorchCall):
                name, call = event
                calls.append((name, call.specialisation, described(call.tensors)))
            elif not isinstance(event.result, int | torch.Size | torch.dtype | torch.device):
                calls.append((event.function, described([*event.args, *event.kwargs.items()])))
                for tensor in tensors_in(event.result):
                    numbers.setdefault(id(tensor), len(numbers))
        return *calls, described(built)

    @contextmanager
    def building(self) -> Iterator[None]:
        outer, self.is_building = self.is_building, True
        try:
            yield
        finally:
            self.is_building = outer

    def step(self, chunks: Sequence[Chunk]) -> Step:
        """A builder holds on to its step, so a later batch is put in the same objects."""
        number, self._steps_in_use = self._steps_in_use, self._steps_in_use + 1
        if number == len(self._steps):
            self._steps.append(_TracedStep(chunks, self, number))
        else:
            _TracedStep.__init__(self._steps[number], chunks, self, number)
        return self._steps[number]

    def _place(self, table: Tensor) -> Tensor:
        self.needs_forward |= not self.is_building
        self.tables.append(table.clone())  # a runner may write to its own
        self._handed_out.append(table)
        return table


class _TracedStep(BufferedStep):
    def __init__(self, chunks: Sequence[Chunk], trace: ForwardTrace, number: int) -> None:
        self._trace, self._number = trace, number
        super().__init__(chunks, trace)

    def __getattribute__(self, name: str) -> Any:
        if name in ("chunks", "context", "first_rows") and not self._trace.is_building:
            self._trace.needs_forward = True
        return super().__getattribute__(name)

    def derived(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        trace = self._trace
        if trace.is_building:
            return super().derived(key, make)
        trace.builders.setdefault((self._number, key), make)
        with trace.building():
            built = super().derived(key, make)
        trace.needs_forward |= not _is_plain(built)
        return built


def _is_plain(value: object) -> bool:
    """Whether a key can describe it."""
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, Tensor | Step | int | float | str | slice | None)
