"""The launches that a step would make, found by running the runner on shapes alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import torch

from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.graph.recording import trace
from zoo_core.ascend.platforms import Emu, Platform
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.step import Chunk, pages_for, random_tokens
from zoo_core.runtime.build import Build
from zoo_core.runtime.checkpoint.reader import ShapesOnly
from zoo_core.runtime.launcher import LaunchLog
from zoo_core.runtime.network import Network
from zoo_core.runtime.source import Source

Launch = tuple[str, Call]
Phase = Literal["decode", "prefill"]


class _Dry(Platform):
    """Skips the arithmetic. With `routed`, kernels that make integers run, on random floats,
    because later kernels' loops and addresses depend on those.
    """

    name = "dry"

    def __init__(self, routed: bool) -> None:
        self._routed = routed
        self._generator = torch.Generator().manual_seed(0)

    def run(self, call: Call, checks: bool = False) -> None:
        if self._routed and any(tensor.dtype == torch.int32 for tensor in call.tensors):
            written = trace(call).written_arguments()
            if any(call.tensors[index].dtype == torch.int32 for index in written):
                Emu().run(replace(call, tensors=[self._filled(t) for t in call.tensors]))

    def _filled(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        # A lone row is a bias, which would skew the choice towards a few experts.
        spread = 1.0 if len(tensor) > 1 else 0.01
        return (torch.randn(tensor.shape, generator=self._generator) * spread).to(tensor.dtype)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(
            tuple(shape), dtype=dtype, device="cpu" if dtype == torch.int32 else "meta"
        )

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.contiguous()


def dry_network(source: Source, build: Build, *, routed: bool = False) -> Network:
    return Network(source.plugin, source.config, build, _Dry(routed))


class DryStep:
    """`batch` sequences of `context` tokens: all of them in prefill, the last `new` in decode."""

    def __init__(
        self, network: Network, phase: Phase, batch: int, context: int, new: int = 1
    ) -> None:
        if phase not in ("decode", "prefill"):
            raise ZooError(f"unknown stage {phase!r}: choose decode or prefill")
        whole_number("batch", batch, 1)
        whole_number("context", context, 1, network.config.context_limit)
        self._network = network
        self._checkpoint = ShapesOnly(network.layout)
        self._pages = batch * (each := pages_for(context))
        start = context - new if phase == "decode" else 0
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
        return self._record(
            lambda: runner.pick(runner.logits(hidden, weights), runner.config.vocab_size)
        )

    def _record(self, run: Callable[[], object]) -> list[Launch]:
        with self._network.launch.observed_by(log := LaunchLog()):
            run()
        return log.launches
