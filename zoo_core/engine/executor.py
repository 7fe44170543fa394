"""A whole model held on the device, with its pool of cache pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo_core import progress
from zoo_core.checkpoint.reader import Checkpoint
from zoo_core.network import Network
from zoo_core.step import Chunk, Tensors


class Executor:
    def __init__(self, network: Network, checkpoint: Checkpoint) -> None:
        self.network = network
        self._embedding = network.weights(checkpoint, "embedding")
        self._head = network.weights(checkpoint, "head")
        self._layers = []
        for layer in network.layers:
            progress.status(f"Loading layer {layer + 1} of {len(network.layers)}")
            self._layers.append(network.weights(checkpoint, layer))
        self.pages = 0
        self._caches: list[Tensors] = []

    def ensure_pages(self, pages: int) -> None:
        """Make the pool at least this large. Growing it drops what is cached."""
        if pages > self.pages:
            self.pages, self._caches = 0, []
            self._caches = [self.network.new_caches(layer, pages) for layer in self.network.layers]
            self.pages = pages

    def forward(self, chunks: Sequence[Chunk], rows: Sequence[int]) -> Tensor:
        """Run one step, and return the logits of these rows of it."""
        network = self.network
        step = network.step(chunks)
        hidden = network.runner.embed(self._embedding, step)
        for layer in network.layers:
            hidden = network.run_layer(
                layer, hidden, self._layers[layer], self._caches[layer], step
            )
        if not rows:
            return torch.empty(0, network.config.vocab_size)
        return network.runner.logits(hidden[list(rows)], self._head)
