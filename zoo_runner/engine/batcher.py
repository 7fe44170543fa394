"""From a step's chunks to the padded batch that a forward pass runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from zoo_core.plugin.step import Chunk
from zoo_runner.execution.forward_batch import (
    ForwardBatch,
    bucket,
    is_decode,
    pad_rows,
    pad_sequences,
)
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Outputs


class Batcher(ABC):
    """What `Decoding` drives. The `Executor` runs its batches, and `zoo bench` only notes them."""

    def __init__(
        self, network: Network, candidates: int | None, *, replay: bool, pads: bool
    ) -> None:
        """Only ids below `candidates` are picked: an embedding can have rows that no token has."""
        self.network, self.replay, self.pads = network, replay, pads
        self.candidates = candidates or network.config.vocab_size
        self._row_shape: Sequence[int] = ()

    @property
    @abstractmethod
    def padding(self) -> Chunk:
        """It has a page and a slot of its own, beyond those that were asked for."""

    @abstractmethod
    def run(self, batch: ForwardBatch, earlier: Tensor | None = None) -> Outputs:
        """To draft, it needs the last layer's output, `earlier`."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """Of any rows of the last layer's output."""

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
        decodes = all(is_decode(chunk, network.spec.drafting) for _, chunk in chunks)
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
