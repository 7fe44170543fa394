"""What a layer keeps between steps."""

from dataclasses import dataclass

import torch

from zoo_core.plugin.step import PAGE_SIZE


@dataclass(frozen=True)
class Cache:
    """A matrix that a layer keeps between steps.

    It is paged, with a row for every `tokens_per_row` tokens; or, with `rows_per_sequence`, each
    running sequence has that many rows, from its `Chunk.slot` times as many, however long it is.
    A new sequence finds old values there, unless `Step.clear_new_sequences` is called. With an MTP
    layer, address rows by position: running a position again is how a draft is rolled back.
    """

    width: int
    dtype: torch.dtype
    tokens_per_row: int = 1
    rows_per_sequence: int | None = None

    def shape(self, pages: int, sequences: int) -> tuple[int, int]:
        if self.rows_per_sequence is not None:
            return sequences * self.rows_per_sequence, self.width
        return pages * PAGE_SIZE // self.tokens_per_row, self.width
