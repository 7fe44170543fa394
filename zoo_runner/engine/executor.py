"""A whole model held on the device, with its caches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from zoo_core.host import progress
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.step import Chunk, Tensors
from zoo_runner.engine.parallel import new_passes
from zoo_runner.execution.network import Network
from zoo_runner.execution.passes import Batch, Outputs, Pass, Passes
from zoo_runner.execution.passes.batch import bucket


class Executor:
    passes: Passes
    filler: Chunk
    """Pads a batch. It has a page and a slot of its own, beyond those that were asked for."""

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
        self.caches: list[Tensors] = []
        # A card records a graph slowly and runs a filler for free. On a CPU it is the reverse.
        self.pads = network.platform.device.type != "cpu"
        self._row_shape: Sequence[int] = ()
        if network.build.world_size > 1:
            step = network.step([Chunk([0], 0, [0])])
            self._row_shape = network.runner.embed(self._weights["embedding"], step).shape[1:]

    def allocate(self, pages: int, slots: int) -> None:
        """Caches of this size for each data-parallel group."""
        self.release()  # so that the old and the new are never held together
        self._allocate(pages, slots)

    def release(self) -> None:
        """Give up the caches, and the graphs that use them."""
        self.caches = []
        vars(self).pop("passes", None)

    def _allocate(self, pages: int, slots: int) -> None:
        network = self.network
        self.caches = [network.new_caches(n, pages + 1, slots + 1) for n in network.all_layers]
        self.passes = new_passes(network, self._weights, dict(enumerate(self.caches)))
        # It is not a sequence's first token, for which a runner may do more.
        self.filler = Chunk([0], 1, [pages], slots)

    def copy_state(self, group: int, source: int, target: int) -> None:
        self.network.copy_state(self.caches, source, target, group)

    @contextmanager
    def own_caches(self, pages: int) -> Iterator[None]:
        """New caches for one sequence. Those of the running requests are back afterwards."""
        held = dict(vars(self))
        try:
            self._allocate(pages, 1)
            yield
        finally:
            self.__dict__ = held

    @contextmanager
    def naming_faults(self) -> Iterator[None]:
        """A card's fault shows as torch's error in a download. The platform must hear of it."""
        try:
            yield
        except RuntimeError:
            self.network.platform.synchronize()
            raise

    def batch(self, chunks: Sequence[tuple[int, Chunk]], replay: bool = True) -> Batch:
        """Each chunk comes with its data-parallel group."""
        decode_tokens = 1 + self.network.spec.drafting if replay and self.replay else 0
        groups = self.network.build.data_parallel_size
        return Batch(chunks, groups, self.filler, decode_tokens, self.pads)

    def plan(
        self, batch: Batch, predicting: Sequence[int] = (), sources: Sequence[int] | None = None
    ) -> Pass:
        """The model's layers or, with `sources`, the MTP layer."""
        network = self.network
        layers = network.layers if sources is None else network.all_layers[-1:]
        if batch.padded:
            predicting = [*predicting, *[0] * (bucket(len(predicting)) - len(predicting))]
        shared = batch.recurs, tuple(self._row_shape), self.candidates
        return Pass(batch.groups, layers, *shared, predicting, sources)

    def run(self, work: Pass, earlier: Tensor | None = None) -> Outputs:
        return self.passes.run(work, earlier)

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Run one step in the first group, and return the last layer's output."""
        return self._eagerly(chunks, None)

    def draft(self, chunks: Sequence[Chunk], hidden: Tensor) -> Tensor:
        """Run the MTP layer. The chunks hold the token after each row of `hidden`."""
        return self._eagerly(chunks, hidden)

    def logits(self, hidden: Tensor, head: Part = "head") -> Tensor:
        return self.network.runner.logits(hidden, self._weights[head])

    def _eagerly(self, chunks: Sequence[Chunk], earlier: Tensor | None) -> Tensor:
        batch = self.batch([(0, chunk) for chunk in chunks], replay=False)
        rows = sum(len(chunk.token_ids) for chunk in chunks)
        sources = None if earlier is None else [*range(rows), *[0] * (batch.rows - rows)]
        return self.run(self.plan(batch, (), sources), earlier).hidden[:rows]
