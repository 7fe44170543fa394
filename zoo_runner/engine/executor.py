"""A whole model held on the device, with its caches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from zoo_core.host import progress
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.step import Chunk, Tensors
from zoo_runner.engine.batcher import Batcher
from zoo_runner.engine.parallel import new_graph_runner
from zoo_runner.execution.forward_batch import ForwardBatch, tokens_in
from zoo_runner.execution.graph_runner import GraphRunner
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Outputs, Worker


class _Allocation(NamedTuple):
    graph_runner: GraphRunner
    padding: Chunk


class Executor(Batcher):
    def __init__(
        self,
        network: Network,
        checkpoint: Checkpoint,
        candidates: int | None = None,
        *,
        replay: bool = False,
    ) -> None:
        # A card captures a graph slowly and runs padding for free. On a CPU it is the reverse.
        super().__init__(network, candidates, replay=replay, pads=network.platform.is_card)
        self._weights = network.end_weights(checkpoint)
        for layer in network.all_layers:
            progress.status(f"Loading layer {layer + 1} of {len(network.all_layers)}")
            self._weights[layer] = network.weights(checkpoint, layer)
        for tensors in self._weights.values():
            network.keep_constant(tensors)
        self._allocated: _Allocation | None = None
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
