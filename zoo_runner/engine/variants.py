"""Steps that between them launch every variant of a model's kernels.

A runner picks variants by a step's rows, its context, and its mix of prefill and decode.
"""

from collections.abc import Callable, Hashable, Iterator

from zoo_runner.engine import scheduler

ChunkSizes = list[tuple[int, int]]
"""Each chunk's number of tokens, and the context at its end."""


def steps_for_every_variant(
    variants_of: Callable[[ChunkSizes], set[Hashable]], context_limit: int, most_requests: int
) -> Iterator[ChunkSizes]:
    """Shortest context first, and then fewest rows. Most of them show nothing new."""
    firsts: dict[frozenset[Hashable], int] = {}
    for context in _edges(context_limit)[1:]:
        shown = (frozenset(variants_of([(rows, context)])) for rows in (1, 2))
        firsts.setdefault(frozenset(shown), context)
    for context in firsts.values():
        for rows in _edges(scheduler.STEP_TOKENS):
            yield from _mixes(rows, context, context_limit, most_requests)


def _edges(most: int) -> list[int]:
    """Both sides of each power of two, which is where tiles change."""
    sides = {2**power + side for power in range(most.bit_length()) for side in (0, 1)}
    return sorted(size for size in {*sides, most} if size <= most)


def _mixes(rows: int, context: int, limit: int, most_requests: int) -> Iterator[ChunkSizes]:
    def prefill(tokens: int) -> tuple[int, int]:
        return tokens, min(max(tokens, context), limit)

    decode = 1, context
    if 1 < rows <= limit:
        yield [prefill(rows)]
    if 2 < rows <= limit and most_requests > 1:
        yield [decode, prefill(rows - 1)]
    if 3 < rows <= most_requests + 1:
        yield [*[decode] * (rows - 2), prefill(2)]
    if rows <= most_requests:
        yield [decode] * rows
    if 3 < rows <= 2 * most_requests:
        yield [prefill(2)] * (rows // 2) + [decode] * (rows % 2)
