"""A whole model held on the device, with its pool of cache pages."""

from collections.abc import Sequence

from torch import Tensor

from zoo_core import progress
from zoo_core.checkpoint.layout import Part
from zoo_core.checkpoint.reader import Checkpoint
from zoo_core.network import Network
from zoo_core.step import Chunk, Step, Tensors


class Executor:
    def __init__(self, network: Network, checkpoint: Checkpoint) -> None:
        self.network = network
        ends: list[Part] = ["embedding", "head"]
        ends += ["draft", "draft_head"] if network.spec.drafting else []
        self._weights = {part: network.weights(checkpoint, part) for part in ends}
        for layer in network.all_layers:
            progress.status(f"Loading layer {layer + 1} of {len(network.all_layers)}")
            self._weights[layer] = network.weights(checkpoint, layer)
        self.pages = self.slots = 0
        self._caches: list[Tensors] = []

    def ensure_room(self, pages: int, slots: int) -> None:
        """Make the pools at least this large. Growing them drops what is cached."""
        if pages > self.pages or slots > self.slots:
            sizes = max(pages, self.pages), max(slots, self.slots)
            self.pages, self.slots, self._caches = 0, 0, []
            self._caches = [self.network.new_caches(n, *sizes) for n in self.network.all_layers]
            self.pages, self.slots = sizes

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one step, and return the last layer's output."""
        step = self.network.step(chunks)
        hidden = self.network.runner.embed(self._weights["embedding"], step)
        for layer in self.network.layers:
            hidden = self._layer(layer, hidden, step)
        return hidden

    def draft(self, chunks: Sequence[Chunk], hidden: Tensor) -> Tensor:
        """Run the MTP layer. The chunks hold the token after each row of `hidden`."""
        assert self.network.draft_layer is not None
        step = self.network.step(chunks)
        joined = self.network.runner.draft_input(hidden, self._weights["draft"], step)
        return self._layer(self.network.draft_layer, joined, step)

    def logits(self, hidden: Tensor, head: Part = "head") -> Tensor:
        return self.network.runner.logits(hidden, self._weights[head])

    def _layer(self, layer: int, hidden: Tensor, step: Step) -> Tensor:
        return self.network.run_layer(
            layer, hidden, self._weights[layer], self._caches[layer], step
        )
