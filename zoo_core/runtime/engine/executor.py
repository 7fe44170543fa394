"""A whole model held on the device, with its caches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from zoo_core.host import progress
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.step import Chunk, Step, Tensors
from zoo_core.runtime.network import Network


class Executor:
    def __init__(self, network: Network, checkpoint: Checkpoint) -> None:
        self.network = network
        self._weights = {part: network.weights(checkpoint, part) for part in network.ends}
        for layer in network.all_layers:
            progress.status(f"Loading layer {layer + 1} of {len(network.all_layers)}")
            self._weights[layer] = network.weights(checkpoint, layer)
        for tensors in self._weights.values():
            network.keep_constant(tensors)
        self.caches: list[Tensors] = []

    def allocate(self, pages: int, slots: int) -> None:
        self.caches = []  # so that the old and the new are never held together
        self.caches = [self.network.new_caches(n, pages, slots) for n in self.network.all_layers]

    def copy_state(self, source: int, target: int) -> None:
        self.network.copy_state(self.caches, source, target)

    @contextmanager
    def own_caches(self, pages: int) -> Iterator[None]:
        """New caches for one sequence. Those of the running requests are back afterwards."""
        held = self.caches
        try:
            self.allocate(pages, 1)
            yield
        finally:
            self.caches = held

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one step, and return the last layer's output."""
        step = self.network.step(chunks)
        hidden = self.network.runner.embed(self._weights["embedding"], step)
        return self._through(self.network.layers, hidden, step)

    def draft(self, chunks: Sequence[Chunk], hidden: Tensor) -> Tensor:
        """Run the MTP layer. The chunks hold the token after each row of `hidden`."""
        assert self.network.draft_layer is not None
        step = self.network.step(chunks)
        joined = self.network.runner.draft_input(hidden, self._weights["draft"], step)
        return self._through([self.network.draft_layer], joined, step)

    def logits(self, hidden: Tensor, head: Part = "head") -> Tensor:
        return self.network.runner.logits(hidden, self._weights[head])

    def _through(self, layers: Iterable[int], hidden: Tensor, step: Step) -> Tensor:
        held = {layer: (self._weights[layer], self.caches[layer]) for layer in layers}
        return self.network.run_layers(held, hidden, step)
