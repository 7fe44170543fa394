"""Bookkeeping for the bounded state: each sequence keeps its latest tokens in a ring.

Position p lives in row p modulo the ring's size. A long chunk would lap the ring, so it is stored
and used in waves. Running a position again overwrites it, which is all that a rollback needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from zoo_core.ops.tiles import round_up
from zoo_core.plugin import PAGE_SIZE, Step

WAVE = 64  # tokens of a sequence


def _waves(step: Step) -> Iterator[list[tuple[int, int, int]]]:
    """Each wave's tokens: chunk, row in the step, and position."""
    for first in range(0, max(len(chunk.token_ids) for chunk in step.chunks), WAVE):
        yield [
            (number, row + index, chunk.start + index)
            for number, (chunk, row) in enumerate(zip(step.chunks, step.first_rows, strict=True))
            for index in range(first, min(first + WAVE, len(chunk.token_ids)))
        ]


@dataclass(frozen=True)
class WindowRing:
    """Every row is stored twice, one lap apart, so that any window is one contiguous load."""

    window: int

    @property
    def rows(self) -> int:
        return 2 * (self.window + WAVE)

    def plan(self, step: Step, ratio: int, most_entries: int) -> list[tuple[Tensor, Tensor]]:
        """For each wave, the moves of `store_rows` and the tokens of the attention kernels."""
        lap, plan = self.rows // 2, []
        for wave in _waves(step):
            moves, tokens = [], []
            for number, row, position in wave:
                base, length = step.chunks[number].slot * self.rows, min(position + 1, self.window)
                moves += [(row, base + position % lap + copy) for copy in (0, lap)]
                entries = min((position + 1) // ratio, most_entries)
                tokens.append((row, base + (position + 1 - length) % lap, length, number, entries))
            plan.append((step.table(moves), step.table(tokens)))
        return plan


@dataclass(frozen=True)
class GroupRing:
    """Holds whole groups, so that none wraps round."""

    ratio: int
    overlap: bool

    @property
    def rows(self) -> int:
        return round_up(self.ratio * (1 + self.overlap) + WAVE, self.ratio)

    def plan(self, step: Step) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each wave, its moves, the entries that it completes, and their first positions."""
        plan = []
        for wave in _waves(step):
            moves, entries, firsts = [], [], []
            for number, row, position in wave:
                chunk, first = step.chunks[number], position + 1 - self.ratio
                base = chunk.slot * self.rows
                moves.append((row, base + position % self.rows))
                if first % self.ratio == 0:
                    previous = base + (first - self.ratio) % self.rows if first else -1
                    token_slot = chunk.pages[first // PAGE_SIZE] * PAGE_SIZE + first % PAGE_SIZE
                    entries.append((base + first % self.rows, previous, token_slot // self.ratio))
                    firsts.append(first)
            plan.append((step.table(moves), step.table(entries), step.table(firsts)))
        return plan
