"""One step of a ragged batch: which tokens run, and where their sequences live in the cache."""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, TypeAlias, TypeVar

import torch
from torch import Tensor

PAGE_SIZE = 128

Tensors: TypeAlias = dict[str, Any]
"""Tensors by name. Among weights, anything else is passed to the runner as it is."""
Derived = TypeVar("Derived")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def random_tokens(lengths: Sequence[int], vocabulary: int, seed: int) -> list[list[int]]:
    generator = random.Random(seed)
    return [[generator.randrange(vocabulary) for _ in range(length)] for length in lengths]


def tile_rows_for(rows: int) -> int:
    """A ragged tile costs the card as much as a full one, so few rows get the cube's smallest."""
    return 16 if rows <= 16 else 128


class Launcher(Protocol):
    """A model's kernels, bound to a platform."""

    def __call__(self, name: str, *tensors: Tensor, **options: object) -> Any:
        """Launch a kernel. Tensor parameters left out at the end are outputs, and are returned.

        An output's dynamic axis gets as many rows as the first tensor has. A `tile_rows`
        parameter is filled in to suit that number.
        """

    def selected(self, name: str, indices: Tensor) -> None:
        """Report a discrete choice, [rows, count], before any kernel uses it.

        A validation judges it against the reference's selection of that name, and may overwrite it.
        """

    def added(self, branch: Tensor) -> None:
        """Report what a stage adds, if that is not just its output less its input."""

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory on the device, for a kernel to write."""

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on the device."""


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


@dataclass(frozen=True)
class Chunk:
    """The tokens that one sequence adds in a step. The first `start` are already cached."""

    token_ids: Sequence[int]
    start: int
    pages: Sequence[int]
    slot: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


class Step:
    """The chunks' tokens, packed row after row. Every table is INT32, on the device."""

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks = tuple(chunks)
        self.device = device
        self.first_rows = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)][:-1]
        self.context = max(chunk.end for chunk in chunks)
        self._derived: dict[Hashable, Any] = {}

    def table(self, values: Sequence[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def derived(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Bookkeeping that is worked out once a step, and shared by all layers."""
        if key not in self._derived:
            self._derived[key] = make()
        value: Derived = self._derived[key]
        return value

    def clear_new_sequences(self, state: Tensor, rows_per_sequence: int) -> None:
        """Zero the rows of each sequence that starts, or starts again, in this step."""
        for chunk in self.chunks:
            if chunk.start == 0:
                state.narrow(0, chunk.slot * rows_per_sequence, rows_per_sequence).zero_()

    @cached_property
    def token_ids(self) -> Tensor:
        return self.table([token for chunk in self.chunks for token in chunk.token_ids])

    @cached_property
    def positions(self) -> Tensor:
        return self.table([p for chunk in self.chunks for p in range(chunk.start, chunk.end)])

    @cached_property
    def slots(self) -> Tensor:
        """[1, tokens]: the cache row that each token is written to."""
        slots = [
            chunk.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            for chunk in self.chunks
            for position in range(chunk.start, chunk.end)
        ]
        return self.table([slots])

    @cached_property
    def block_table(self) -> Tensor:
        """[chunks, pages]: each sequence's pages in order, padded with page 0."""
        width = pages_for(self.context)
        return self.table([[*chunk.pages, *[0] * width][:width] for chunk in self.chunks])

    def visible_keys(self, tokens_per_key: int = 1) -> Tensor:
        """[tokens, 2]: each token's chunk, and how many cached keys it may see."""

        def make() -> Tensor:
            chunks = enumerate(self.chunks)
            seen = [(n, p + 1) for n, chunk in chunks for p in range(chunk.start, chunk.end)]
            return self.table([(n, tokens // tokens_per_key) for n, tokens in seen])

        return self.derived(("visible_keys", tokens_per_key), make)

    @cached_property
    def decode_tiles(self) -> Tensor:
        """A tile for each chunk of one token: its row, token count, chunk and position."""
        return self._tiles(1, lambda tokens: tokens == 1)

    def prefill_tiles(self, tile_tokens: int) -> Tensor:
        """The longer chunks, cut in tiles: first row, token count, chunk and first position."""
        key = ("prefill_tiles", tile_tokens)
        return self.derived(key, lambda: self._tiles(tile_tokens, lambda tokens: tokens > 1))

    def _tiles(self, size: int, wanted: Callable[[int], bool]) -> Tensor:
        tiles = [
            (row + position - chunk.start, min(size, chunk.end - position), number, position)
            for number, (chunk, row) in enumerate(zip(self.chunks, self.first_rows, strict=True))
            if wanted(len(chunk.token_ids))
            for position in range(chunk.start, chunk.end, size)
        ]
        return self.table(tiles)
