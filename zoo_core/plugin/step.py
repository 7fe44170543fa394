"""One step of a ragged batch: which tokens run, and where their sequences live in the cache."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial, wraps
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from zoo_core.compat import StepCompat

PAGE_SIZE = 128
"""Tokens in a page of the cache."""

Tensors: TypeAlias = dict[str, Any]
"""Tensors by name. Among weights, anything else is passed to the runner as it is."""
Derived = TypeVar("Derived")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class Chunk:
    """The tokens that one sequence adds in a step. The first `start` are already cached."""

    token_ids: Sequence[int]
    start: int
    pages: Sequence[int]
    slot: int = 0
    """The sequence's place among those that are running, which gives it its rows of any state."""

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)


def _once_a_step(make: Callable[["Step"], Tensor]) -> Callable[["Step"], Tensor]:
    return wraps(make)(lambda step: step.derived(make, partial(make, step)))


class Step(StepCompat):
    """One forward pass over several sequences' new tokens, packed row after row.

    `chunks` holds each sequence's tokens, `first_rows` the row at which each chunk starts, and
    `context` the length of the longest sequence. Every table is INT32, on the device.
    A layer hands a result to later layers by putting it in `handed`: see `Launcher.received`.
    """

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks = tuple(chunks)
        self.device = device
        self.first_rows = [0, *accumulate(len(chunk.token_ids) for chunk in chunks)][:-1]
        self.context = max(chunk.end for chunk in chunks)
        self.handed: dict[str, Tensor] = {}
        self._width = pages_for(self.context)
        self._derived: dict[Hashable, Any] = {}

    def table(self, values: Sequence[Any]) -> Tensor:
        """The values as an INT32 tensor on the device."""
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def derived(self, key: Hashable, make: Callable[[], Derived]) -> Derived:
        """Bookkeeping that is worked out once a step, and shared by all layers.

        Read `chunks`, `first_rows` and `context`, and call `table`, only within a `make`. A
        replayed step then runs those functions alone, and none of the model's `forward`.
        """
        if key not in self._derived:
            self._derived[key] = make()
        value: Derived = self._derived[key]
        return value

    def clear_new_sequences(self, state: Tensor, rows_per_sequence: int) -> None:
        """Zero the rows of each sequence that starts, or starts again, in this step."""
        for slot in self.derived("new slots", lambda: [c.slot for c in self.chunks if not c.start]):
            state.narrow(0, slot * rows_per_sequence, rows_per_sequence).zero_()

    def in_rings(self, ring_pages: int, most_tokens: int) -> list[tuple[slice, "Step"]]:
        """This step for a cache in which each sequence goes round a ring of pages.

        A long chunk would lap its ring, so the step is cut into steps of at most `most_tokens`.
        Each comes with its rows in this one.
        """

        def wave(first: int) -> Step:
            chunks = []
            for chunk, row in zip(self.chunks, self.first_rows, strict=True):
                skip, stop = max(first - row, 0), max(first + most_tokens - row, 0)
                if tokens := chunk.token_ids[skip:stop]:
                    base = chunk.slot * ring_pages
                    pages = [base + page % ring_pages for page in range(pages_for(chunk.end))]
                    chunks.append(Chunk(tokens, chunk.start + skip, pages, chunk.slot))
            return self._with(chunks)

        def waves() -> list[tuple[slice, Step]]:
            firsts = range(0, self.first_rows[-1] + len(self.chunks[-1].token_ids), most_tokens)
            return [(slice(first, first + most_tokens), wave(first)) for first in firsts]

        return self.derived(("in_rings", ring_pages, most_tokens), waves)

    @property
    @_once_a_step
    def token_ids(self) -> Tensor:
        """[tokens]."""
        return self.table([token for chunk in self.chunks for token in chunk.token_ids])

    @property
    @_once_a_step
    def positions(self) -> Tensor:
        """[tokens]: each token's place in its sequence."""
        return self.table([p for chunk in self.chunks for p in range(chunk.start, chunk.end)])

    @property
    @_once_a_step
    def slot_mapping(self) -> Tensor:
        """[1, tokens]: the cache row that each token is written to."""
        slots = [
            chunk.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
            for chunk in self.chunks
            for position in range(chunk.start, chunk.end)
        ]
        return self.table([slots])

    @property
    @_once_a_step
    def block_table(self) -> Tensor:
        """[chunks, pages]: each sequence's pages in order, padded with page 0."""
        width = self._width
        return self.table([[*chunk.pages, *[0] * width][:width] for chunk in self.chunks])

    def visible_keys(self, tokens_per_key: int = 1) -> Tensor:
        """[tokens, 2]: each token's chunk, and how many cached keys it may see."""

        def make() -> Tensor:
            chunks = enumerate(self.chunks)
            seen = [(n, p + 1) for n, chunk in chunks for p in range(chunk.start, chunk.end)]
            return self.table([(n, tokens // tokens_per_key) for n, tokens in seen])

        return self.derived(("visible_keys", tokens_per_key), make)

    @property
    @_once_a_step
    def decode_tiles(self) -> Tensor:
        """A tile for each chunk of one token: its row, token count, chunk and position."""
        return self._tiles(1, lambda tokens: tokens == 1)

    def prefill_tiles(self, tile_tokens: int) -> Tensor:
        """The longer chunks, cut in tiles: first row, token count, chunk and first position."""
        key = ("prefill_tiles", tile_tokens)
        return self.derived(key, lambda: self._tiles(tile_tokens, lambda tokens: tokens > 1))

    def query_tiles(self, tile_tokens: int, longest_decode: int) -> tuple[Tensor, Tensor]:
        """Both kinds of tile, where each token of a short chunk, such as a draft, is a decode."""

        def make() -> tuple[Tensor, Tensor]:
            decodes = self._tiles(1, lambda tokens: tokens <= longest_decode)
            return decodes, self._tiles(tile_tokens, lambda tokens: tokens > longest_decode)

        return self.derived(("query_tiles", tile_tokens, longest_decode), make)

    def _with(self, chunks: Sequence[Chunk]) -> "Step":
        return Step(chunks, self.device)

    def _tiles(self, size: int, wanted: Callable[[int], bool]) -> Tensor:
        tiles = [
            (row + position - chunk.start, min(size, chunk.end - position), number, position)
            for number, (chunk, row) in enumerate(zip(self.chunks, self.first_rows, strict=True))
            if wanted(len(chunk.token_ids))
            for position in range(chunk.start, chunk.end, size)
        ]
        return self.table(tiles)
