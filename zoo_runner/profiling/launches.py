"""The launches that a step would make, found by running the runner on shapes alone."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.platforms import Emu, Platform
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.ranks import Ranks
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.checkpoint.reader import ShapesOnly
from zoo_runner.execution.build import Build
from zoo_runner.execution.fusion import Launch, parts_of
from zoo_runner.execution.launcher import LaunchLog
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source

Phase = Literal["decode", "prefill"]

_MOST_SEQUENCES = 4096
_MOST_NEW_TOKENS = 2**20


@dataclass(frozen=True)
class Collective:
    """An all-reduce across the ranks."""

    op: str  # sum or max
    bytes: int  # of one rank's tensor


class _Dry(Platform):
    """Skips the arithmetic. With `routed`, kernels that make integers run, on random floats,
    because later kernels' loops and addresses depend on those.
    """

    name = "dry"

    def __init__(self, routed: bool) -> None:
        self._routed = routed
        self.collectives: list[Collective] = []

    @contextmanager
    def unrouted(self) -> Iterator[None]:
        routed, self._routed = self._routed, False
        try:
            yield
        finally:
            self._routed = routed

    def reduce(self, tensor: torch.Tensor, op: str) -> None:
        self.collectives.append(Collective(op, tensor.nbytes))

    def run(self, call: Call, checks: bool = False) -> None:
        if self._routed:
            for _, part in parts_of("", call):
                self._route(part)

    def _route(self, call: Call) -> None:
        if any(tensor.dtype == torch.int32 for tensor in call.tensors):
            written = trace(call).written_arguments()
            if any(call.tensors[index].dtype == torch.int32 for index in written):
                generator = torch.Generator().manual_seed(0)  # so a step never depends on another
                Emu().run(replace(call, tensors=[_filled(t, generator) for t in call.tensors]))

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(
            tuple(shape), dtype=dtype, device="cpu" if dtype == torch.int32 else "meta"
        )

    empty = blank

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous()


def _filled(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor
    # A lone row is a bias, which would skew the choice towards a few experts.
    spread = 1.0 if len(tensor) > 1 else 0.01
    return (torch.randn(tensor.shape, generator=generator) * spread).to(tensor.dtype)


def dry_network(source: Source, build: Build, *, routed: bool = False) -> Network:
    """The first rank's share of the model."""
    platform = _Dry(routed)
    count = build.tensor_parallel_size
    ranks = Ranks(0, count, platform.reduce) if count > 1 else None
    return Network(source.plugin, source.config, build, platform, ranks)


class DryStep:
    """`batch` sequences of `context` tokens: all of them in prefill, the last `new` in decode."""

    def __init__(
        self,
        network: Network,
        phase: Phase,
        batch: int,
        context: int,
        new: int = 1,
        *,
        fused: bool = False,
    ) -> None:
        if phase not in ("decode", "prefill"):
            raise ZooError(f"unknown stage {phase!r}: choose decode or prefill")
        whole_number("batch", batch, 1, _MOST_SEQUENCES)
        whole_number("context", context, 1, network.config.context_limit)
        assert isinstance(network.platform, _Dry)
        self._network, self._platform, self._fused = network, network.platform, fused
        self._checkpoint = ShapesOnly(network.layout)
        self._pages = batch * (each := pages_for(context))
        start = context - new if phase == "decode" else 0
        whole_number("batch times context", batch * (context - start), 1, _MOST_NEW_TOKENS)
        tokens = random_tokens([context - start] * batch, network.config.vocab_size, seed=0)
        chunks = [Chunk(tokens[n], start, range(n * each, (n + 1) * each), n) for n in range(batch)]
        self._step = network.step(chunks)
        self.embedding = self._record(self._embed)

    def _embed(self) -> None:
        weights = self._network.weights(self._checkpoint, "embedding")
        self._hidden = self._network.runner.embed(weights, self._step)

    def draft_input(self) -> list[Launch]:
        runner, weights = self._network.runner, self._network.weights(self._checkpoint, "draft")
        return self._record(lambda: runner.draft_input(self._hidden, weights, self._step))

    def layer(self, layer: int) -> list[Launch]:
        network = self._network
        weights = network.weights(self._checkpoint, layer)
        caches = network.new_caches(layer, self._pages, len(self._step.chunks))
        return self._record(
            lambda: network.run_layers({layer: (weights, caches)}, self._hidden, self._step)
        )

    def head(self, rows: int) -> list[Launch]:
        runner, weights = self._network.runner, self._network.weights(self._checkpoint, "head")
        hidden = self._hidden[:rows]
        with self._platform.unrouted():  # no later kernel depends on the pick
            return self._record(
                lambda: runner.pick(runner.logits(hidden, weights), runner.config.vocab_size)
            )

    def take_collectives(self) -> list[Collective]:
        """Those that the runner has asked for since the last call."""
        taken, self._platform.collectives = self._platform.collectives, []
        return taken

    def _record(self, run: Callable[[], object]) -> list[Launch]:
        with self._network.launch.observed_by(log := LaunchLog(self._fused)):
            run()
        return log.launches
