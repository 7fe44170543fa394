"""The tokens that a validation runs, and the steps that they are cut into."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from itertools import accumulate, cycle, islice

import torch

from zoo_core.errors import ZooError
from zoo_core.plugin.step import PAGE_SIZE, Chunk, pages_for
from zoo_runner.checkpoint.tokenizer import Tokenizer


@dataclass(frozen=True)
class Schedule:
    """One sequence: the start of a text, of which step i runs positions cuts[i] to cuts[i + 1]."""

    text: int
    cuts: Sequence[int]
    phase: str = "short"
    """A twin goes on to "tall" steps, with many rows, and then to "long" sequences."""


@dataclass(frozen=True)
class PlannedStep:
    chunks: list[Chunk]
    rows: torch.Tensor  # where its tokens are among all the sequences'
    reference_rows: torch.Tensor  # and among all the texts'
    phase: str


class Workload:
    """The decoded tokens are given, so both sides see the same input.

    The reference runs the texts. A model is causal, so many sequences can share one text.
    """

    def __init__(self, texts: list[list[int]], schedules: Sequence[Schedule], seed: int) -> None:
        self.texts = texts
        self.lengths = [schedule.cuts[-1] for schedule in schedules]
        self.tokens = [(n, p) for n, length in enumerate(self.lengths) for p in range(length)]
        self.slots = len(schedules) + 1
        # Shuffled, and with page 0 left poisoned, so that a wrong page cannot hold the right data.
        self.pages = 1 + sum(map(pages_for, self.lengths))
        free = iter(random.Random(seed).sample(range(1, self.pages), self.pages - 1))
        self._block_tables = [list(islice(free, pages_for(length))) for length in self.lengths]
        self._schedules = schedules
        starts = [0, *accumulate(map(len, texts))]
        self.reference_rows = torch.tensor([starts[schedules[n].text] + p for n, p in self.tokens])
        # The MTP layer's input. A text's last token has no next, so it gets the first.
        self.next_tokens = [tokens[1:] + tokens[:1] for tokens in texts]

    def steps(self, *, draft: bool = False) -> list[PlannedStep]:
        texts, first_rows = (
            self.next_tokens if draft else self.texts,
            [0, *accumulate(self.lengths)],
        )
        steps = []
        for index in range(max(len(schedule.cuts) for schedule in self._schedules) - 1):
            chunks: list[Chunk] = []
            rows: list[int] = []
            for number, schedule in enumerate(self._schedules):
                start, end = [*schedule.cuts[index : index + 2], 0, 0][:2]
                if start < end:
                    tokens, slot = texts[schedule.text][start:end], self.slots - 1 - number
                    chunks.append(Chunk(tokens, start, self._block_tables[number], slot))
                    rows += range(first_rows[number] + start, first_rows[number] + end)
                    phase = schedule.phase
            if chunks:
                own = torch.tensor(rows), self.reference_rows[rows]
                steps.append(PlannedStep(chunks, *own, phase))
        return steps


def ragged_lengths(batch: int, longest: int) -> list[int]:
    """The longest, one that decodes across a page edge, a short one, then a spread."""
    special = [longest, PAGE_SIZE - 2 if longest > PAGE_SIZE else longest * 2 // 3, 5]
    spread = (longest * index // batch for index in range(1, batch))
    return [max(1, min(length, longest)) for length in [*special, *spread][:batch]]


def prefill_then_decode(texts: list[list[int]], decode_steps: int, seed: int) -> Workload:
    """The first prompt comes in two chunks, so one step mixes a continued prefill with decodes."""
    cuts = [[0, *range(len(text) - decode_steps, len(text) + 1)] for text in texts]
    if split := cuts[0][1] * 2 // 5:
        cuts[0].insert(1, split)
    return Workload(texts, [Schedule(number, own) for number, own in enumerate(cuts)], seed)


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
