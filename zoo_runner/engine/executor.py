"""A whole model held on the device, with its caches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from zoo_core.host import progress
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.step import Chunk, Tensors
from zoo_runner.engine.parallel import new_graph_runner
from zoo_runner.execution.forward_batch import (
    ForwardBatch,
    bucket,
    pad_rows,
    pad_sequences,
    tokens_in,
)
from zoo_runner.execution.graph_runner import GraphRunner
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Outputs, Worker


class _Allocation(NamedTuple):
    graph_runner: GraphRunner
    padding: Chunk


class Executor:
    def __init__(
        self,
        network: Network,
        checkpoint: Checkpoint,
        candidates: int | None = None,
        *,
        replay: bool = False,
    ) -> None:
        """Only ids below `candidates` are picked: an embedding can have rows that no token has."""
        self.network, self.replay = network, replay
        self.candidates = candidates or network.config.vocab_size
        self._weights = network.end_weights(checkpoint)
        for layer in network.all_layers:
            progress.status(f"Loading layer {layer + 1} of {len(network.all_layers)}")
            self._weights[layer] = network.weights(checkpoint, layer)
        for tensors in self._weights.values():
            network.keep_constant(tensors)
        self._allocated: _Allocation | None = None
        # A card captures a graph slowly and runs padding for free. On a CPU it is the reverse.
        self.pads = network.platform.is_card
        self._row_shape: Sequence[int] = ()
        if network.build.world_size > 1:
            step = network.step([Chunk([0], 0, [0])])
            self._row_shape = tuple(
                network.runner.embed(self._weights["embedding"], step).shape[1:]
            )

    @property
    def graph_runner(self) -> GraphRunner:
        assert self._allocated, "the caches are not allocated"
        return self._allocated.graph_runner

    @property
    def padding(self) -> Chunk:
        """It has a page and a slot of its own, beyond those that were asked for."""
        assert self._allocated, "the caches are not allocated"
        return self._allocated.padding

    @property
    def caches(self) -> list[Tensors]:
        return [*self.graph_runner.worker.caches.values()]

    def allocate(self, pages: int, slots: int) -> None:
        """Caches of this size for each data-parallel group."""
        self.release()  # so that the old and the new are never held together
        network = self.network
        caches = {n: network.new_caches(n, pages + 1, slots + 1) for n in network.all_layers}
        # Padding is not a sequence's first token, for which a runner may do more.
        padding = Chunk([0], 1, [pages], slots)
        graph_runner = new_graph_runner(Worker(network, self._weights, caches))
        self._allocated = _Allocation(graph_runner, padding)

    def release(self) -> None:
        """Give up the caches, and the graphs that use them."""
        self._allocated = None

    def copy_state(self, group: int, source: int, target: int) -> None:
        self.network.copy_state(self.caches, source, target, group)

    @contextmanager
    def own_caches(self, pages: int) -> Iterator[None]:
        """New caches for one sequence. Those of the running requests are back afterwards."""
        running = self._allocated
        try:
            self.allocate(pages, 1)
            yield
        finally:
            self._allocated = running

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """A card's fault shows as torch's error in a download. The platform must hear of it."""
        try:
            yield
        except RuntimeError:
            self.network.platform.synchronize()
            raise

    def batch(
        self, chunks: Sequence[tuple[int, Chunk]], replay: bool = True
    ) -> tuple[ForwardBatch, list[int]]:
        """Each chunk comes with its data-parallel group. Also returns the row where each starts."""
        network = self.network
        groups: list[list[Chunk]] = [[] for _ in range(network.build.data_parallel_size)]
        places, filled = [], [0] * len(groups)
        for group, chunk in chunks:
            places.append((group, filled[group]))
            filled[group] += len(chunk.token_ids)
            groups[group].append(chunk)
        decodes = all(c.start and len(c.token_ids) <= 1 + network.spec.drafting for _, c in chunks)
        capturable = decodes and replay and self.replay
        if self.pads and decodes:
            pad_sequences(groups, self.padding)
        elif self.pads:
            for own in groups:
                pad_rows(own, self.padding, network.config.context_limit)
        # An idle group's experts still serve the other groups.
        groups = [own or [self.padding] for own in groups]
        batch = ForwardBatch(
            groups,
            network.layers,
            self.candidates,
            self._row_shape,
            capturable,
            bucketed=capturable or self.pads,
        )
        starts = [*accumulate(batch.rows, initial=0)]
        return batch, [starts[group] + row for group, row in places]

    def plan(
        self,
        batch: ForwardBatch,
        predicting: Sequence[int] = (),
        sources: Sequence[int] | None = None,
    ) -> ForwardBatch:
        """The batch for the model's layers or, with `sources`, for the MTP layer."""
        if self.pads:
            predicting = [*predicting, *[0] * (bucket(len(predicting)) - len(predicting))]
        layers = batch.layers if sources is None else self.network.all_layers[-1:]
        return replace(batch, layers=layers, predicting=predicting, sources=sources)

    def run(self, batch: ForwardBatch, earlier: Tensor | None = None) -> Outputs:
        return self.graph_runner.run(batch, earlier)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one step in the first group, and return the last layer's output."""
        return self._eagerly(chunks, None)

    def draft(self, chunks: Sequence[Chunk], hidden: Tensor) -> Tensor:
        """Run the MTP layer. The chunks hold the token after each row of `hidden`."""
        return self._eagerly(chunks, hidden)

    def logits(self, hidden: Tensor, head: Part = "head") -> Tensor:
        return self.network.runner.logits(hidden, self._weights[head])

    def _eagerly(self, chunks: Sequence[Chunk], earlier: Tensor | None) -> Tensor:
        batch, _ = self.batch([(0, chunk) for chunk in chunks], replay=False)
        rows = tokens_in(chunks)
        sources = None if earlier is None else [*range(rows), *[0] * (sum(batch.rows) - rows)]
        return self.run(self.plan(batch, (), sources), earlier).hidden[:rows]
