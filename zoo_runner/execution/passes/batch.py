"""What a pass runs, padded so that few shapes occur."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from zoo_core.plugin.step import Chunk

_BUCKET_STEP = 8


def bucket(count: int) -> int:
    """The next of 0, 1, 2, 4, 8, 16, 24, 32 and so on."""
    if count <= _BUCKET_STEP:
        return count and 1 << (count - 1).bit_length()
    return -(-count // _BUCKET_STEP) * _BUCKET_STEP


def _tokens(chunks: Sequence[Chunk]) -> int:
    return sum(len(chunk.token_ids) for chunk in chunks)


class Batch:
    """Chunks sorted into their data-parallel groups, with fillers whose results nobody reads."""

    def __init__(
        self,
        chunks: Sequence[tuple[int, Chunk]],
        groups: int,
        filler: Chunk,
        decode_tokens: int,
        padded: bool,
    ) -> None:
        """Each chunk comes with its group. One that decodes has at most `decode_tokens`."""
        self.groups: list[list[Chunk]] = [[] for _ in range(groups)]
        places, filled = [], [0] * groups
        for group, chunk in chunks:
            places.append((group, filled[group]))
            filled[group] += len(chunk.token_ids)
            self.groups[group].append(chunk)
        self.recurs = all(c.start and len(c.token_ids) <= decode_tokens for _, c in chunks)
        """Whether all the chunks decode, so that later steps will have the same shapes."""
        self.padded = padded and self.recurs
        if self.padded:
            self._fill_buckets(filler, decode_tokens)
        for own in self.groups:
            if not own:  # an idle group's experts still serve the other groups
                own.append(filler)
        *starts, self.rows = accumulate(map(_tokens, self.groups), initial=0)
        self.first_rows = [starts[group] + row for group, row in places]
        """For each of the chunks, as they were given."""

    def _fill_buckets(self, filler: Chunk, decode_tokens: int) -> None:
        counts = [Counter(len(chunk.token_ids) for chunk in own) for own in self.groups]
        for length in range(1, decode_tokens + 1):
            size = bucket(max(count[length] for count in counts))
            for own, count in zip(self.groups, counts, strict=True):
                own += [replace(filler, token_ids=[0] * length)] * (size - count[length])


@dataclass(frozen=True)
class Pass:
    """All that a rank is told about one pass. Rows count through the groups in order."""

    groups: Sequence[Sequence[Chunk]]
    layers: Sequence[int]
    recurs: bool
    row_shape: Sequence[int]
    """That of one token's hidden state, for the ranks that hold no embedding."""
    candidates: int
    predicting: Sequence[int] = ()
    """The rows whose logits are wanted."""
    sources: Sequence[int] | None = None
    """To draft: for each row, the row of the last layer's output that it follows."""

    @property
    def rows(self) -> list[int]:
        """How many each group has."""
        return [*map(_tokens, self.groups)]
