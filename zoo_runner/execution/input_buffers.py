"""Where the steps of a forward pass get their INT32 tables."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from zoo_core.plugin.step import Chunk, Step

_ALIGNMENT = 128  # elements: each table starts on 512 bytes, as a tensor of its own would
_NARROWEST_BLOCK_TABLE = 8


class InputBuffers:
    """The `expected` tables share one buffer and one upload. Any other is uploaded by itself."""

    def __init__(
        self, device: torch.device, expected: Sequence[Tensor] = (), *, bucketed: bool = False
    ) -> None:
        self.device, self.bucketed = device, bucketed
        sizes = (-(-table.numel() // _ALIGNMENT) * _ALIGNMENT for table in expected)
        *self._starts, size = accumulate(sizes, initial=0)
        self._buffer = torch.empty(size, dtype=torch.int32, device=device)
        self.upload(expected)

    def upload(self, expected: Sequence[Tensor]) -> None:
        """New values for tables of the same shapes, at the same addresses."""
        self._expected, packed = expected, torch.zeros(len(self._buffer), dtype=torch.int32)
        for start, table in zip(self._starts, expected, strict=True):
            packed[start : start + table.numel()] = table.flatten()
        if expected:
            self._buffer.copy_(packed)
        self.rewind()

    def rewind(self) -> None:
        self._taken, self._missed = 0, False

    @property
    def as_expected(self) -> bool:
        """Whether the pass has asked for exactly the expected tables, in their order."""
        return not self._missed and self._taken == len(self._expected)

    def step(self, chunks: Sequence[Chunk]) -> Step:
        return BufferedStep(chunks, self)

    def table(self, values: Sequence[Any]) -> Tensor:
        with DisableTorchFunction():  # a table is an input of a graph, and no part of it
            return self._place(torch.tensor(values, dtype=torch.int32))

    def _place(self, table: Tensor) -> Tensor:
        if self._taken == len(self._expected) or not table.equal(self._expected[self._taken]):
            self._missed = True
            return table.to(self.device)
        start, self._taken = self._starts[self._taken], self._taken + 1
        return self._buffer[start : start + table.numel()].view(table.shape)


class BufferedStep(Step):
    def __init__(self, chunks: Sequence[Chunk], inputs: InputBuffers) -> None:
        self._inputs = inputs
        super().__init__(chunks, inputs.device)
        if inputs.bucketed:
            self._width = max(_NARROWEST_BLOCK_TABLE, 1 << (self._width - 1).bit_length())

    def table(self, values: Sequence[Any]) -> Tensor:
        return self._inputs.table(values)

    def _with(self, chunks: Sequence[Chunk]) -> Step:
        return self._inputs.step(chunks)
