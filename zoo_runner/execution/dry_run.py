"""The dry run: a model's forward pass on shapes alone, which needs no weights and no card."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.platforms import Emu, Platform
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.layout import Part
from zoo_core.plugin.ranks import Groups, Ranks
from zoo_core.plugin.step import Chunk, Tensors, pages_for
from zoo_runner.checkpoint.reader import ShapesOnly
from zoo_runner.execution.build import Build
from zoo_runner.execution.forward_batch import ForwardBatch, is_decode
from zoo_runner.execution.forward_trace import ForwardTrace
from zoo_runner.execution.fusion import Launch, parts_of
from zoo_runner.execution.network import Network
from zoo_runner.execution.recorder import Collective, collectives_in, launches_in
from zoo_runner.execution.source import Source
from zoo_runner.execution.token_dispatcher import TokenDispatcher, among_equal_groups
from zoo_runner.execution.worker import Worker

Phase = Literal["decode", "prefill"]

_MOST_SEQUENCES = 4096
_MOST_NEW_TOKENS = 2**20


class DryPlatform(Platform):
    """Skips the arithmetic. With `routed`, kernels that make integers run, on random floats,
    because later kernels' loops and addresses depend on those.
    """

    name, is_dry = "dry", True

    def __init__(self, routed: bool = False) -> None:
        self.routed = routed

    def run(self, call: Call, checks: bool = False) -> None:
        for _, part in parts_of("", call) if self.routed else ():
            if _writes_integers(part):
                generator = torch.Generator().manual_seed(0)  # so a step never depends on another
                Emu().run(replace(part, tensors=[_filled(t, generator) for t in part.tensors]))

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        device = "cpu" if dtype == torch.int32 else "meta"
        return torch.zeros(tuple(shape), dtype=dtype, device=device)

    empty = blank

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.contiguous()


def _writes_integers(call: Call) -> bool:
    integers = {at for at, tensor in enumerate(call.tensors) if tensor.dtype == torch.int32}
    return bool(integers and integers.intersection(trace(call).written_arguments()))


def _filled(tensor: Tensor, generator: torch.Generator) -> Tensor:
    if not tensor.is_meta:
        return tensor
    # A lone row is a bias, which would skew the choice towards a few experts.
    spread = 1.0 if len(tensor) > 1 else 0.01
    return (torch.randn(tensor.shape, generator=generator) * spread).to(tensor.dtype)


def dry_network(source: Source, build: Build, *, routed: bool = False) -> Network:
    """The first rank's share of the model."""

    def reduce(tensor: Tensor, how: str) -> None:
        """The recorder notes a collective, and there is no value to reduce."""

    across_groups = partial(reduce)  # another object, by which the recorder tells the two apart
    size, dispatch = build.tensor_parallel_size, TokenDispatcher(among_equal_groups)
    groups = Groups(0, build.data_parallel_size, across_groups, dispatch=dispatch)
    ranks = Ranks(0, size, reduce, groups) if size > 1 else Ranks(groups=groups)
    return Network(source.plugin, source.config, build, DryPlatform(routed), ranks)


def dry_worker(worker: Worker) -> Worker:
    """The same model and rank, with the shapes of its weights and caches."""

    def shapes(held: Tensors) -> Tensors:
        return {
            name: torch.empty(v.shape, dtype=v.dtype, device="meta") if torch.is_tensor(v) else v
            for name, v in held.items()
        }

    return Worker(
        worker.network.on(DryPlatform()),
        {part: shapes(held) for part, held in worker.weights.items()},
        {layer: shapes(held) for layer, held in worker.caches.items()},
    )


class DryRun:
    """The launches of a step of any chunks, one part of a dry network at a time.

    Every data-parallel group has the same chunks, unless `other_groups` gives those of all but the
    first. With `fused`, they are a card's launches; but unless `joined`, none holds two stages.
    """

    def __init__(
        self,
        network: Network,
        chunks: Sequence[Chunk],
        *,
        fused: bool = False,
        joined: bool = True,
        other_groups: Sequence[Sequence[Chunk]] = (),
    ) -> None:
        assert isinstance(network.platform, DryPlatform)
        self._platform = network.platform
        self._network, self._chunks = network, chunks
        self._trace = partial(ForwardTrace, fused=fused, joined=joined)
        groups = [chunks, *(other_groups or [chunks] * (network.build.data_parallel_size - 1))]
        decodes = all(is_decode(chunk, network.spec.drafting) for chunk in chunks)
        self._batch = ForwardBatch(groups, (), network.config.vocab_size, capturable=decodes)
        self._weights: dict[Part, Tensors] = {}
        self._collectives: list[Collective] = []
        self._hidden: Tensor | None = None
        self.embedding = self._launches("embedding", self._batch)

    def draft_input(self) -> list[Launch]:
        return self._launches("draft", replace(self._batch, sources=range(sum(self._batch.rows))))

    def layer(self, layer: int) -> list[Launch]:
        """The MTP layer has the number after the last layer's."""
        return self._launches(layer, replace(self._batch, layers=[layer]))

    def head(self, rows: int) -> list[Launch]:
        """The logits of so many rows, and the pick among them."""
        routed, self._platform.routed = self._platform.routed, False  # nothing follows the pick
        try:
            return self._launches("head", replace(self._batch, predicting=[0] * rows))
        finally:
            self._platform.routed = routed

    def launches(self, rows: int) -> list[Launch]:
        """Those of every part, with one layer of each kind and the head on so many rows."""
        network = self._network
        layers = [
            one for n in network.one_of_each_kind(network.all_layers) for one in self.layer(n)
        ]
        draft = self.draft_input() if network.spec.drafting else []
        return [*self.embedding, *layers, *draft, *self.head(rows)]

    def take_collectives(self) -> list[Collective]:
        """Those of the parts that have run since the last call."""
        taken, self._collectives = self._collectives, []
        return taken

    def _launches(self, part: Part, batch: ForwardBatch) -> list[Launch]:
        network, chunks = self._network, self._chunks
        if part not in self._weights:
            self._weights[part] = network.weights(ShapesOnly(network.layout), part)
        pages = 1 + max(max(chunk.pages) for chunk in chunks)
        slots = 1 + max(chunk.slot for chunk in chunks)
        caches = {layer: network.new_caches(layer, pages, slots) for layer in batch.layers}
        traced = self._trace(Worker(network, self._weights, caches), batch, self._hidden)
        self._hidden = traced.hidden
        self._collectives += collectives_in(traced.parts[part], network.spec.ranks)
        return launches_in(traced.parts[part])


class DryStep(DryRun):
    """`batch` sequences of `context` tokens: from `position` on in prefill, or the last `new`."""

    def __init__(
        self,
        network: Network,
        phase: Phase,
        batch: int,
        context: int,
        new: int = 1,
        *,
        position: int = 0,
        fused: bool = False,
        joined: bool = True,
    ) -> None:
        if phase not in ("decode", "prefill"):
            raise ZooError(f"unknown stage {phase!r}: choose decode or prefill")
        whole_number("batch", batch, 1, _MOST_SEQUENCES)
        whole_number("context", context, 1, network.config.context_limit)
        start, each = context - new if phase == "decode" else position, pages_for(context)
        whole_number("batch times context", batch * (context - start), 1, _MOST_NEW_TOKENS)
        tokens = random_tokens([context - start] * batch, network.config.vocab_size, seed=0)
        chunks = [Chunk(tokens[n], start, range(n * each, (n + 1) * each), n) for n in range(batch)]
        super().__init__(network, chunks, fused=fused, joined=joined)
