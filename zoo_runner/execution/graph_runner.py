"""Run forward passes on one rank: replayed where that is possible, and eagerly where it is not.

A decode step is captured the second time that its key occurs. From then on it is replayed.
"""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.errors import first_line
from zoo_runner.execution.dry_run import dry_worker
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.forward_trace import ForwardTrace
from zoo_runner.execution.graphs import CapturedGraph, CardGraph, HostGraph, npu
from zoo_runner.execution.input_buffers import InputBuffers
from zoo_runner.execution.recorder import variants_in
from zoo_runner.execution.worker import Outputs, Worker

_MOST_GRAPHS = 128  # on a card, each takes one of a limited number of streams
_MOST_GRAPH_BYTES = 2**30
_MOST_KEYS_SEEN = 4096


@dataclass(frozen=True)
class _Entry:
    graph: CapturedGraph
    buffers: InputBuffers
    earlier: Tensor | None
    trace: ForwardTrace


class GraphRunner:
    """It holds a worker, and the graphs that were captured on that worker's caches."""

    def __init__(self, worker: Worker) -> None:
        """The caches' last page and last slot are for padding."""
        self.worker, self._platform = worker, worker.network.platform
        # By a batch's sizes and its trace's key, with the least recently used first.
        self._entries: OrderedDict[tuple[Hashable, Hashable], _Entry] = OrderedDict()
        self._seen: dict[int, str | None] = {}  # each key's hash, with what its capture ran into
        self.captured = self.replayed = 0
        self.obstacle: str | None = None
        """Why the latest decode step could not be captured."""
        for layer, held in worker.caches.items():
            for name, cache in worker.network.runner.caches(layer).items():
                held[name][-cache.shape(1, 1)[0] :].zero_()

    @cached_property
    def _dry_worker(self) -> Worker:
        return dry_worker(self.worker)

    @cached_property
    def _pool(self) -> object:
        return npu().graph_pool_handle()

    def dry_run(
        self, batch: ForwardBatch, earlier: Tensor | None, *, fused: bool = False
    ) -> ForwardTrace:
        """The pass on shapes alone, with one layer of each kind."""
        layers = self.worker.network.one_of_each_kind(batch.layers)
        return ForwardTrace(self._dry_worker, replace(batch, layers=layers), earlier, fused=fused)

    @torch.inference_mode()
    def run(self, batch: ForwardBatch, earlier: Tensor | None = None) -> Outputs:
        device = self._platform.device
        if not (batch.capturable or self._platform.is_card):  # on a CPU, uploads cost nothing
            return self._forward(batch, InputBuffers(device), earlier)
        shape = None if earlier is None else earlier.shape
        sizes = batch.rows, (*batch.layers,), len(batch.predicting), batch.candidates, shape
        try:
            if batch.capturable and (key := self._look_up(batch, sizes)):
                trace = self._entries[key].trace
            else:
                trace = self.dry_run(batch, earlier)
                key = (sizes, trace.key(batch)) if batch.capturable else None
        except Exception as error:  # if it is a fault, the real run will raise it again
            self.obstacle = f"cannot run on shapes alone ({first_line(error)})"
            return self._forward(batch, InputBuffers(device), earlier)
        if key and key in self._entries:
            self._entries.move_to_end(key)
            return self._replay(self._entries[key], trace, earlier)
        buffers = InputBuffers(device, trace.tables, bucketed=batch.bucketed)
        if key and self._is_worth_capturing(key, trace):
            return self._capture(key, batch, trace, buffers, earlier)
        return self._forward(batch, buffers, earlier)

    def _forward(
        self, batch: ForwardBatch, buffers: InputBuffers, earlier: Tensor | None
    ) -> Outputs:
        buffers.rewind()
        return self.worker.forward(batch, self.worker.prepare(batch, buffers), earlier)

    def _look_up(self, batch: ForwardBatch, sizes: Hashable) -> tuple[Hashable, Hashable] | None:
        """The key of the batch's graph, found by the builders of graphs of the same sizes."""
        traces = {
            (*entry.trace.builders,): entry.trace
            for (own, _), entry in self._entries.items()
            if own == sizes and not entry.trace.needs_forward
        }
        for trace in reversed(traces.values()):
            key = sizes, trace.key(batch)
            # Only a graph's own builders are sure to give its tables the right values.
            found = self._entries.get(key)
            if found and (found.trace is trace or found.trace.key(batch) == key[1]):
                return key
        return None

    def _is_worth_capturing(self, key: Hashable, trace: ForwardTrace) -> bool:
        if len(self._seen) >= _MOST_KEYS_SEEN:
            self._seen.clear()
        is_new = (digest := hash(key)) not in self._seen  # it may never come again
        self.obstacle = self._seen.setdefault(digest, None) or trace.obstacle
        return not (is_new or self.obstacle)

    def _replay(self, entry: _Entry, trace: ForwardTrace, earlier: Tensor | None) -> Outputs:
        entry.buffers.upload(trace.tables)
        if entry.earlier is not None and earlier is not None:
            entry.earlier.copy_(earlier)
        entry.graph.replay()
        self.replayed += 1
        return entry.graph.outputs

    def _capture(
        self,
        key: tuple[Hashable, Hashable],
        batch: ForwardBatch,
        trace: ForwardTrace,
        buffers: InputBuffers,
        earlier: Tensor | None,
    ) -> Outputs:
        platform, fixed = self._platform, None if earlier is None else earlier.clone()
        graph = CardGraph(platform, self._pool) if platform.is_card else HostGraph(platform)
        with self.worker.network.launch.recorder.recording(graph.note):
            outputs = graph.outputs = self._forward(batch, buffers, fixed)
        if not buffers.as_expected or graph.variants != variants_in(trace.events):
            graph.obstacle = "does different work in layers to which it gives one layer_kind"
        if graph.obstacle:
            self.obstacle = self._seen[hash(key)] = graph.obstacle
            return outputs
        graph.capture(lambda: self._forward(batch, buffers, fixed))
        entries = self._entries
        entries[key] = _Entry(graph, buffers, fixed, trace)
        self.captured += 1
        while len(entries) > 1 and (
            len(entries) > _MOST_GRAPHS
            or sum(entry.graph.nbytes for entry in entries.values()) > _MOST_GRAPH_BYTES
        ):
            entries.popitem(last=False)
        return outputs
