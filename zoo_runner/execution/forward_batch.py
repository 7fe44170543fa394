"""What one forward pass runs, and the padding that keeps its shapes few."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from zoo_core.plugin.step import PAGE_SIZE, Chunk

_BUCKET_STEP = 8
_FEWEST_ROWS = 16


@dataclass(frozen=True)
class ForwardBatch:
    """All that a rank is told about one forward pass. Rows count through the groups in order."""

    groups: Sequence[Sequence[Chunk]]
    """The chunks of each data-parallel group."""
    layers: Sequence[int]
    candidates: int
    """Only ids below it are picked."""
    row_shape: Sequence[int] = ()
    """That of one token's hidden state, for the ranks that hold no embedding."""
    capturable: bool = False
    """Whether it may be captured in a graph, since later steps will have the same shapes."""
    bucketed: bool = False
    """Whether a block table's width is a power of two, so that it seldom changes."""
    predicting: Sequence[int] = ()
    """The rows whose logits are wanted."""
    sources: Sequence[int] | None = None
    """To draft: for each row, the row of the last layer's output that it follows."""

    @property
    def rows(self) -> tuple[int, ...]:
        """How many each group has."""
        return (*map(tokens_in, self.groups),)


def tokens_in(chunks: Sequence[Chunk]) -> int:
    return sum(len(chunk.token_ids) for chunk in chunks)


def is_decode(chunk: Chunk, drafting: bool) -> bool:
    return chunk.start > 0 and len(chunk.token_ids) <= 1 + drafting


def bucket(count: int) -> int:
    """The next of 0, 1, 2, 4, 8, 16, 24, 32 and so on."""
    if count <= _BUCKET_STEP:
        return count and 1 << (count - 1).bit_length()
    return -(-count // _BUCKET_STEP) * _BUCKET_STEP


def pad_sequences(groups: Sequence[list[Chunk]], padding: Chunk) -> None:
    """Fill a decode step's groups up to the same bucket of sequences, for each length of chunk."""
    counts = [Counter(len(chunk.token_ids) for chunk in own) for own in groups]
    for length in sorted(set().union(*counts)):
        size = bucket(max(count[length] for count in counts))
        for own, count in zip(groups, counts, strict=True):
            own += [replace(padding, token_ids=[0] * length)] * (size - count[length])


def pad_rows(chunks: list[Chunk], padding: Chunk, context_limit: int) -> None:
    """Fill a prefill or mixed step up to 16, 32, 64 or a multiple of 128 rows.

    PyPTO 0.2.1 keeps a control-flow cache on the card for each set of shapes that it has seen.
    """
    rows = tokens_in(chunks)
    multiple = min(max(_FEWEST_ROWS, 1 << (rows - 1).bit_length()), PAGE_SIZE)
    missing, longest = -rows % multiple, min(PAGE_SIZE, context_limit) - padding.start
    lengths = (min(longest, missing - first) for first in range(0, missing, longest))
    chunks += [replace(padding, token_ids=[0] * length) for length in lengths]
