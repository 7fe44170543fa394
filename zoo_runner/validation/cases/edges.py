"""The twin's workloads. Short sequences come first, so that a replay meets most faults early."""

from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, pairwise

from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.validation.cases.workload import Schedule, Workload

ChunkLengths = Sequence[int]  # of one sequence's chunks, step by step
Phases = Mapping[str, Sequence[ChunkLengths]]

SHORTEST_REACH = 2048  # FP16 holds every position up to here
LAST_CHUNK = 300  # tokens: three tiles of queries, which start off a page's edge

_LARGEST_BATCH = 131  # more sequences than the tallest tile has rows
_BATCHES = (_LARGEST_BATCH, 17, 16, 3)  # of decode steps
# Neighbours at any power of two apart get different texts, so a mixed-up cache shows.
_SHORT_TEXTS = 5
_BATCH_PROMPTS = (1, 2, 3, 4, 5, 1, 2)
_CHUNKS = [
    (1, 1, 2, 3, 8, 1, 1, 1, 14, 1, 31, 1, 1, 61, 2, 1, 2),
    (15, 16, 17, 1, 63, 1, 1, 64, 65, 1),
    (PAGE_SIZE - 1, 1, 1, 2),
    (PAGE_SIZE, PAGE_SIZE + 1, 1),
    (PAGE_SIZE + 1, 1, 1),
]
# Past the sizes at which a step or an expert takes taller tiles. Its tiles of queries start off a
# page's edge, so they straddle tiles of keys.
_BIG_CHUNKS = (37, 1100, 1, 200, 1)
# A full step and more, whose rows `stress.vary_input_scale` sends to the same experts.
_CROWDED = (*[0] * len(_BIG_CHUNKS), 520)
_DECODES = (1, 1, 1, 1)
_ENDING = (LAST_CHUNK - 11, 2, *[1] * 8)


def edge_workload(
    context: int, vocabulary: int, seed: int, windows: Collection[int] = ()
) -> Workload:
    """Every size of chunk and batch at which kernels tend to go wrong."""
    batched = [
        (_BATCH_PROMPTS[n % len(_BATCH_PROMPTS)], *(int(n < batch) for batch in _BATCHES))
        for n in range(_LARGEST_BATCH)
    ]
    short = [*batched, *((0, *[0] * len(_BATCHES), *sizes) for sizes in _CHUNKS)]
    longest = _page_by_page(context, windows)
    # Its last steps have a short sequence on each side.
    beside = (*[0] * (len(longest) - len(_ENDING)), 5, *_ENDING[1:])
    texts = [n % _SHORT_TEXTS for n in range(len(short))] + [0, _SHORT_TEXTS, 1, _SHORT_TEXTS, 2]
    tall, long = [_BIG_CHUNKS, _CROWDED], [beside, longest, beside]
    phases: Phases = {"short": short, "tall": tall, "long": long}
    return _workload(phases, texts, context, vocabulary, seed)


def long_workload(
    context: int, vocabulary: int, seed: int, windows: Collection[int] = ()
) -> Workload:
    """Few steps, which reach a long context."""
    half = (context - len(_DECODES)) // 2
    short = [(PAGE_SIZE - 2, *_DECODES), (5, *_DECODES)]
    phases: Phases = {"short": short, "tall": [(3 * PAGE_SIZE,)], "long": [(half, half, *_DECODES)]}
    return _workload(phases, [0, 1, 2, 2], context, vocabulary, seed)


def _workload(
    phases: Phases, texts: Sequence[int], context: int, vocabulary: int, seed: int
) -> Workload:
    """Each phase starts when the one before it is over."""
    schedules: list[Schedule] = []
    for phase, sequences in phases.items():
        waiting = [0] * max((len(schedule.cuts) for schedule in schedules), default=0)
        for sizes in sequences:
            cuts = [min(cut, context) for cut in accumulate([*waiting, *sizes], initial=0)]
            schedules.append(Schedule(texts[len(schedules)], cuts, phase))
    lengths = [
        max(schedule.cuts[-1] for schedule in schedules if schedule.text == text)
        for text in sorted(set(texts))
    ]
    return Workload(random_tokens(lengths, vocabulary, seed), schedules, seed)


def _page_by_page(context: int, windows: Collection[int]) -> list[int]:
    """Decode the last token of each page and the first of the next: any tile ends at one.

    It does the same with the tokens whose window starts on each side of a page's edge.
    The last edge is crossed by a chunk instead, so that one step has rows on both sides of it.
    """
    pages = max(0, (context - LAST_CHUNK) // PAGE_SIZE - 1)
    sizes = [1, *[PAGE_SIZE - 2, 1, 1] * pages]
    spare = context - sum(sizes) - sum(_ENDING)
    cuts = {*accumulate(sizes, initial=0)}
    late = {window + PAGE_SIZE - back for window in windows for back in range(3)}
    cuts |= {cut for cut in late if cut < sum(sizes)}
    parts = [end - start for start, end in pairwise(sorted(cuts))]
    return [*parts, max(1, _ENDING[0] + spare), *_ENDING[1:]]
