"""Run every variant of every kernel once, so that no request has to wait for a compile.

Many steps get a dry run, and those that show a new variant run, with one layer of each kind.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from zoo_core.host import progress
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.engine import scheduler
from zoo_runner.engine.decoding import SCORED_ROWS
from zoo_runner.engine.executor import Executor
from zoo_runner.engine.variants import ChunkSizes, steps_for_every_variant
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.recorder import launches_in


class WarmUp:
    def __init__(self, executor: Executor, context_limit: int, most_requests: int) -> None:
        self._executor, self._limit, self._requests = executor, context_limit, most_requests
        self._groups = executor.network.build.data_parallel_size
        self._decoded = 1 + executor.network.spec.drafting
        self._known: set[Hashable] = set()

    @torch.inference_mode()
    def run(self) -> None:
        """Every chunk uses the padding's page and slot, so the caches stay as they are."""

        def variants_of(sizes: ChunkSizes) -> set[Hashable]:
            return self._variants(self._batches([sizes]))

        for sizes in steps_for_every_variant(variants_of, self._limit, self._requests):
            for groups in self._arrangements(sizes):
                self._run_if_new(groups)
        self._executor.network.platform.synchronize()

    def _arrangements(self, sizes: ChunkSizes) -> Iterator[list[ChunkSizes]]:
        """The experts' variants also depend on how many rows the other groups have."""
        yield [sizes]
        if others := self._groups - 1:
            full = min(scheduler.STEP_TOKENS, self._limit)
            yield [sizes, *[sizes] * others]
            yield [sizes, *[[(full, full)]] * others]
            yield [[], sizes]

    def _run_if_new(self, groups: list[ChunkSizes]) -> None:
        if (shown := self._variants(self._batches(groups))) <= self._known:
            return
        self._known |= shown
        progress.status(f"Compiling {len(self._known)} variants of the kernels")
        groups = groups + [[] for _ in range(self._groups - len(groups))]
        for turn in range(self._groups):  # each group's ranks compile for themselves
            earlier = None
            for batch in self._batches(groups[turn:] + groups[:turn]):
                earlier = self._executor.run(batch, earlier).hidden

    def _batches(self, groups: Sequence[ChunkSizes]) -> list[ForwardBatch]:
        executor, padding = self._executor, self._executor.padding
        chunks = [
            (
                group,
                Chunk([0] * tokens, end - tokens, [*padding.pages] * pages_for(end), padding.slot),
            )
            for group, sizes in enumerate(groups)
            for tokens, end in sizes
        ]
        batch, _ = executor.batch(chunks)
        most = max(SCORED_ROWS, self._requests * self._decoded)
        predicting = range(min(sum(len(chunk.token_ids) for _, chunk in chunks), most))
        batches = [executor.plan(batch, predicting)]
        if executor.network.spec.drafting:
            batches.append(executor.plan(batch, predicting, range(sum(batch.rows))))
        few = executor.network.one_of_each_kind
        return [replace(batch, layers=few(batch.layers), capturable=False) for batch in batches]

    def _variants(self, batches: list[ForwardBatch]) -> set[Hashable]:
        variants: set[Hashable] = set()
        executor, earlier = self._executor, None
        fused = executor.network.platform.is_card
        for batch in batches:
            try:
                trace = executor.graph_runner.dry_run(batch, earlier, fused=fused)
            except Exception:  # this runner needs values, so its variants cannot be foreseen
                return set()
            variants |= {
                (call.kernel, call.specialisation) for _, call in launches_in(trace.events)
            }
            earlier = trace.hidden
        return variants
