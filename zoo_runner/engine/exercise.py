"""Launch every kernel of a model, for an observer to see."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.engine.executor import Executor
from zoo_runner.execution.network import Network


def first_chunks(prompts: Sequence[Sequence[int]], room: int) -> list[Chunk]:
    """Each prompt in a slot of its own, with pages for `room` tokens."""
    each = pages_for(room)
    return [Chunk(p, 0, range(n * each, (n + 1) * each), n) for n, p in enumerate(prompts)]


def exercise(network: Network, folder: Path, lengths: Sequence[int]) -> None:
    """A ragged prefill of random prompts, and then a decode step."""
    executor, room = Executor(network, network.open(folder)), max(lengths) + 1
    executor.allocate(pages_for(room) * len(lengths), len(lengths))
    prefill = first_chunks(random_tokens(lengths, network.config.vocab_size, seed=0), room)
    for chunks in (prefill, [replace(c, token_ids=[1], start=c.end) for c in prefill]):
        hidden = executor.forward(chunks)
        if network.spec.drafting:
            hidden = executor.draft(chunks, hidden)
        logits = executor.logits(hidden)
    network.runner.pick(logits, logits.shape[1] - 1)
