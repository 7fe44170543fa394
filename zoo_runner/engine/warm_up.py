"""Run every variant of every kernel once, so that no request has to wait for a compile.

A runner picks variants by a step's rows, its context, and its mix of prefill and decode. Many such
steps are rehearsed, and those that show a new variant run, with one layer of each kind.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import torch

from zoo_core.host import progress
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.engine import scheduler
from zoo_runner.engine.decoding import SCORED_ROWS
from zoo_runner.engine.executor import Executor
from zoo_runner.execution.passes import Pass

Sizes = list[tuple[int, int]]
"""Each chunk's number of tokens, and the context at its end."""


def _edges(most: int) -> list[int]:
    """Both sides of each power of two, which is where tiles change."""
    sides = {2**power + side for power in range(most.bit_length()) for side in (0, 1)}
    return sorted(size for size in {*sides, most} if size <= most)


class WarmUp:
    def __init__(self, executor: Executor, context_limit: int, most_requests: int) -> None:
        self._executor, self._limit, self._requests = executor, context_limit, most_requests
        self._rehearsal = executor.passes.rehearsal
        self._groups = executor.network.build.data_parallel_size
        self._decoded = 1 + executor.network.spec.drafting
        self._fused = executor.network.platform.device.type != "cpu"
        self._known: set[Hashable] = set()

    @torch.inference_mode()
    def run(self) -> None:
        """Every chunk uses the filler's page and slot, so the caches stay as they are."""
        for context in self._distinct_contexts():
            for rows in _edges(scheduler.STEP_TOKENS):
                for sizes in self._mixes(rows, context):
                    for groups in self._arrangements(sizes):
                        self._run_if_new(groups)
        self._executor.network.platform.synchronize()

    def _distinct_contexts(self) -> list[int]:
        """The shortest context of each set at which the runner does something else."""
        firsts: dict[frozenset[Hashable], int] = {}
        for context in _edges(self._limit)[1:]:
            steps = ([[(rows, context)]] for rows in (1, 2))
            shown = (frozenset(self._variants(self._passes(groups))) for groups in steps)
            firsts.setdefault(frozenset(shown), context)
        return [*firsts.values()]

    def _mixes(self, rows: int, context: int) -> Iterator[Sizes]:
        def prefill(tokens: int) -> tuple[int, int]:
            return tokens, min(max(tokens, context), self._limit)

        decode, most = (1, context), self._requests
        if 1 < rows <= self._limit:
            yield [prefill(rows)]
        if 2 < rows <= self._limit and most > 1:
            yield [decode, prefill(rows - 1)]
        if 3 < rows <= most + 1:
            yield [*[decode] * (rows - 2), prefill(2)]
        if rows <= most:
            yield [decode] * rows
        if 3 < rows <= 2 * most:
            yield [prefill(2)] * (rows // 2) + [decode] * (rows % 2)

    def _arrangements(self, sizes: Sizes) -> Iterator[list[Sizes]]:
        """The experts' variants also depend on how many rows the other groups have."""
        yield [sizes]
        if others := self._groups - 1:
            full = min(scheduler.STEP_TOKENS, self._limit)
            yield [sizes, *[sizes] * others]
            yield [sizes, *[[(full, full)]] * others]
            yield [[], sizes]

    def _run_if_new(self, groups: list[Sizes]) -> None:
        if (shown := self._variants(self._passes(groups))) <= self._known:
            return
        self._known |= shown
        progress.status(f"Compiling {len(self._known)} variants of the kernels")
        groups = groups + [[] for _ in range(self._groups - len(groups))]
        for turn in range(self._groups):  # each group's ranks compile for themselves
            earlier = None
            for work in self._passes(groups[turn:] + groups[:turn]):
                earlier = self._executor.run(work, earlier).hidden

    def _passes(self, groups: Sequence[Sizes]) -> list[Pass]:
        executor, filler = self._executor, self._executor.filler
        chunks = [
            (
                group,
                Chunk([0] * tokens, end - tokens, [*filler.pages] * pages_for(end), filler.slot),
            )
            for group, sizes in enumerate(groups)
            for tokens, end in sizes
        ]
        batch = executor.batch(chunks)
        most = max(SCORED_ROWS, self._requests * self._decoded)
        predicting = range(min(sum(len(chunk.token_ids) for _, chunk in chunks), most))
        passes = [executor.plan(batch, predicting)]
        if executor.network.spec.drafting:
            passes.append(executor.plan(batch, predicting, range(batch.rows)))
        few = self._rehearsal.one_of_each_kind
        return [replace(work, layers=few(work.layers), recurs=False) for work in passes]

    def _variants(self, passes: list[Pass]) -> set[Hashable]:
        variants: set[Hashable] = set()
        earlier = None
        for work in passes:
            try:
                script = self._rehearsal.script(work, earlier, self._fused)
            except Exception:  # this runner needs values, so its variants cannot be foreseen
                return set()
            variants |= {(call.kernel, call.specialisation) for call in script.launches}
            earlier = script.hidden
        return variants
