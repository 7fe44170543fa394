"""The tokens that a validation runs, and the steps that they are cut into."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import accumulate, cycle, islice

import torch

from zoo_core.errors import ZooError
from zoo_core.plugin.step import PAGE_SIZE, Chunk, pages_for
from zoo_core.runtime.checkpoint.tokenizer import Tokenizer

DEFAULT_BATCH = 3
DEFAULT_PROMPT_LEN = 520  # past attention's first tile of keys, so that its softmax is carried
DEFAULT_DECODE_STEPS = 4


def ragged_lengths(batch: int, longest: int) -> list[int]:
    """The longest, one that decodes across a page edge, a short one, then a spread."""
    special = [longest, PAGE_SIZE - 2 if longest > PAGE_SIZE else longest * 2 // 3, 5]
    spread = (longest * index // batch for index in range(1, batch))
    return [max(1, min(length, longest)) for length in [*special, *spread][:batch]]


def text_tokens(
    lengths: Sequence[int], tokenizer: Tokenizer, vocabulary: int, seed: int
) -> list[list[int]]:
    """Each sequence starts at a different paragraph, and wraps round."""
    paragraphs = (files(__package__) / "passage.txt").read_text("utf-8").strip().split("\n\n")
    sequences = []
    for number, length in enumerate(lengths):
        first = (seed + number) % len(paragraphs)
        tokens = tokenizer.encode("\n\n".join(paragraphs[first:] + paragraphs[:first]))
        if not tokens or max(tokens) >= vocabulary:
            raise ZooError(f"the tokenizer does not match the model's {vocabulary} token ids")
        sequences.append(list(islice(cycle(tokens), length)))
    return sequences


@dataclass(frozen=True)
class PlannedStep:
    chunks: list[Chunk]
    rows: torch.Tensor  # where its tokens are among all the sequences' rows


class Workload:
    """Teacher-forced: the decoded tokens are given, so both sides see the same input."""

    def __init__(self, sequences: list[list[int]], decode_steps: int, seed: int) -> None:
        self.sequences = sequences
        self.decode_steps = decode_steps
        self.prompt_lengths = [len(tokens) - decode_steps for tokens in sequences]
        self.tokens = [(n, p) for n, tokens in enumerate(sequences) for p in range(len(tokens))]
        # Shuffled, and with page 0 left poisoned, so that a wrong page cannot hold the right data.
        self.pages = 1 + sum(pages_for(len(tokens)) for tokens in sequences)
        free = iter(random.Random(seed).sample(range(1, self.pages), self.pages - 1))
        self._block_tables = [list(islice(free, pages_for(len(tokens)))) for tokens in sequences]
        self._first_rows = [0, *accumulate(map(len, sequences))]
        self.slots = len(sequences) + 1
        self.steps = self._plan(sequences)
        # The MTP layer's input. A sequence's last token has no next, so it gets the first.
        self.next_tokens = [tokens[1:] + tokens[:1] for tokens in sequences]

    def draft_steps(self) -> list[PlannedStep]:
        return self._plan(self.next_tokens)

    def _plan(self, sequences: list[list[int]]) -> list[PlannedStep]:
        edges = [
            [0, *range(length, length + self.decode_steps + 1)] for length in self.prompt_lengths
        ]
        # The first prompt comes in two chunks, so one step mixes a continued prefill with decodes.
        if split := self.prompt_lengths[0] * 2 // 5:
            edges[0].insert(1, split)
        steps = []
        for index in range(len(edges[0]) - 1):
            chunks: list[Chunk] = []
            rows: list[int] = []
            for number, own in enumerate(edges):
                if index + 1 < len(own):
                    start, end, first = own[index], own[index + 1], self._first_rows[number]
                    tokens, slot = sequences[number][start:end], len(sequences) - number
                    chunks.append(Chunk(tokens, start, self._block_tables[number], slot))
                    rows += range(first + start, first + end)
            steps.append(PlannedStep(chunks, torch.tensor(rows)))
        return steps
