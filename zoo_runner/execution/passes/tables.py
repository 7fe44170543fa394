"""Where a pass's steps get their tables."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from zoo_core.plugin.step import Chunk, Step

_ALIGNMENT = 128  # elements: each table starts on 512 bytes, as a tensor of its own would
_NARROWEST_BLOCK_TABLE = 8


class Tables:
    """Uploads each table by itself."""

    def __init__(self, device: torch.device, bucketed: bool = False) -> None:
        """If `bucketed`, a block table's width is a power of two, so that it seldom changes."""
        self.device, self.bucketed = device, bucketed

    def step(self, chunks: Sequence[Chunk]) -> Step:
        return _Step(chunks, self)

    def make(self, values: Sequence[Any]) -> Tensor:
        with DisableTorchFunction():  # a table is an input of a record, and no part of it
            return self._place(torch.tensor(values, dtype=torch.int32))

    def _place(self, table: Tensor) -> Tensor:
        return table.to(self.device)


class Packed(Tables):
    """The tables that a rehearsal foresaw, in one buffer on the device."""

    def __init__(self, foreseen: Sequence[Tensor], device: torch.device, bucketed: bool) -> None:
        super().__init__(device, bucketed)
        sizes = (-(-table.numel() // _ALIGNMENT) * _ALIGNMENT for table in foreseen)
        *self._starts, self._size = accumulate(sizes, initial=0)
        self._buffer = torch.empty(self._size, dtype=torch.int32, device=device)
        self.upload(foreseen)
        self.rewind()

    def upload(self, foreseen: Sequence[Tensor]) -> None:
        """New values for tables of the same shapes, at the same addresses."""
        self._foreseen, packed = foreseen, torch.zeros(self._size, dtype=torch.int32)
        for start, table in zip(self._starts, foreseen, strict=True):
            packed[start : start + table.numel()] = table.flatten()
        self._buffer.copy_(packed)

    def rewind(self) -> None:
        self._taken, self._surprised = 0, False

    @property
    def as_foreseen(self) -> bool:
        """Whether the pass has asked for exactly these tables, in this order."""
        return not self._surprised and self._taken == len(self._foreseen)

    def _place(self, table: Tensor) -> Tensor:
        if self._taken == len(self._foreseen) or not table.equal(self._foreseen[self._taken]):
            self._surprised = True
            return super()._place(table)
        start, self._taken = self._starts[self._taken], self._taken + 1
        return self._buffer[start : start + table.numel()].view(table.shape)


class _Step(Step):
    def __init__(self, chunks: Sequence[Chunk], tables: Tables) -> None:
        super().__init__(chunks, tables.device)
        self._tables = tables
        if tables.bucketed:
            self._width = max(_NARROWEST_BLOCK_TABLE, 1 << (self._width - 1).bit_length())

    def table(self, values: Sequence[Any]) -> Tensor:
        return self._tables.make(values)

    def _with(self, chunks: Sequence[Chunk]) -> Step:
        return self._tables.step(chunks)
