"""The time of every step of a schedule: a few are profiled, and the rest interpolated."""

from collections.abc import Sequence
from itertools import combinations
from statistics import mean

import numpy as np

from zoo_ascend.timing.stitches import HOST_MICROSECONDS_PER_LAUNCH
from zoo_core.host import progress
from zoo_core.host.tokens import random_tokens
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.bench.load import StepShape
from zoo_runner.execution.dry_run import DryRun
from zoo_runner.execution.network import Network
from zoo_runner.profiling.profiling import profile_parts, untimed_parts

PROFILED_STEPS = 5  # of those that only decode, and as many of those that have a prompt
_CANDIDATES = 512
_ALIKE = 0.02  # a step is not profiled if it brings the others less near than this, on average
# Below these a size hardly shows in a step's time, so that a ratio of two says little.
_SMALL = np.array([16, 16, 4, 8192, 2**17, 16])


def step_microseconds(network: Network, steps: Sequence[StepShape], *, replay: bool) -> np.ndarray:
    """`network` is a dry one, whose experts are routed."""
    sizes = np.array([_sizes(step) for step in steps], float)
    decodes = np.array([step.decodes for step in steps])
    kinds = [kind for kind in (np.flatnonzero(decodes), np.flatnonzero(~decodes)) if len(kind)]
    chosen = [kind[representatives(sizes[kind])] for kind in kinds]
    times, every = np.zeros(len(steps)), np.concatenate(chosen)
    times[every] = profiled_microseconds(network, [steps[n] for n in every], replay=replay)
    for kind, known in zip(kinds, chosen, strict=True):
        times[kind] = interpolated(sizes[kind], sizes[known], times[known])
    return times


def profiled_microseconds(
    network: Network, steps: Sequence[StepShape], *, replay: bool
) -> list[float]:
    """A step that is not replayed also has to wait for the host to make its launches."""
    pages = max(sum(pages_for(sum(c)) for c in own.tolist()) for s in steps for own in s.groups)
    slots = max(len(own) for step in steps for own in step.groups)
    untimed = []
    for number, step in enumerate(steps, 1):
        progress.status(f"Finding the launches of step {number} of {len(steps)}")
        busiest, *others = _chunks(network, step, pages, slots)
        run = DryRun(network, busiest, fused=True, other_groups=others)
        untimed.append(untimed_parts(network, run, step.predicting))
    times = []
    for step, parts in zip(steps, profile_parts(untimed), strict=True):
        card = sum(part.count * part.estimate_cycles for part in parts) / CYCLES_PER_MICROSECOND
        host = sum(p.count * len(p.kernels) for p in parts) * mean(HOST_MICROSECONDS_PER_LAUNCH)
        times.append(card if replay and step.decodes else max(card, host))
    return times


def _chunks(network: Network, step: StepShape, pages: int, slots: int) -> list[list[Chunk]]:
    """Pages and slots count down, so every step's caches have one height and share a compile."""
    groups = []
    for seed, own in enumerate(_busiest_first(step)):
        tokens = random_tokens(own[:, 0].tolist(), network.config.vocab_size, seed=seed)
        chunks, top = [], pages
        for number, (ids, start) in enumerate(zip(tokens, own[:, 1].tolist(), strict=True)):
            count = pages_for(start + len(ids))
            chunks.append(Chunk(ids, start, range(top - count, top), slots - 1 - number))
            top -= count
        groups.append(chunks)
    return groups


def _busiest_first(step: StepShape) -> list[np.ndarray]:
    """The groups step together, so the others wait for the one with the most rows or keys."""
    return sorted(step.groups, key=lambda own: (own[:, 0].sum(), own.sum()), reverse=True)


def _sizes(step: StepShape) -> list[int]:
    """All rows; the busiest group's rows, sequences, keys and query-key pairs; the head's rows."""
    tokens, cached = _busiest_first(step)[0].T.astype(np.int64)
    rows, keys = sum(own[:, 0].sum() for own in step.groups), cached + tokens
    return [rows, tokens.sum(), len(tokens), keys.sum(), tokens @ keys, step.predicting]


def representatives(sizes: np.ndarray) -> list[int]:
    """Steps that are near to the others. Each is the one that most cuts the mean distance."""
    sample = np.unique(np.linspace(0, len(sizes) - 1, _CANDIDATES, dtype=int))
    distances = _distances(sizes[sample], sizes[sample])
    nearest, chosen = np.full(len(sample), np.inf), list[int]()
    while len(chosen) < PROFILED_STEPS:
        best = np.minimum(distances, nearest).mean(1).argmin()
        before, nearest = nearest.mean(), np.minimum(distances[best], nearest)
        if before - nearest.mean() < _ALIKE:
            break
        chosen.append(int(sample[best]))
    return chosen


def interpolated(sizes: np.ndarray, known: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The time of the nearest known step, scaled by a linear fit to all the known ones."""
    wanted, given = (np.insert(own / _SMALL, 0, 1, axis=1) for own in (sizes, known))
    costs = _costs(given / times[:, None])
    nearest = _distances(sizes, known).argmin(1)
    return np.asarray(times[nearest] * (wanted @ costs) / (given @ costs)[nearest])


def _distances(some: np.ndarray, others: np.ndarray) -> np.ndarray:
    left, right = np.log(some + _SMALL), np.log(others + _SMALL)
    return np.asarray(np.linalg.norm(left[:, None] - right, axis=-1))


def _costs(terms: np.ndarray) -> np.ndarray:
    """The least-squares solution of terms @ costs = 1 in which no cost is negative.

    The first term is the constant. It is always kept, with fewer others than there are steps.
    """
    steps, count = terms.shape
    fits = []
    for size in range(min(steps, count)):
        for others in combinations(range(1, count), size):
            costs, kept = np.zeros(count), [0, *others]
            costs[kept] = np.linalg.lstsq(terms[:, kept], np.ones(steps), rcond=None)[0]
            if (costs[kept] > 0).all():
                fits.append((round(float(np.linalg.norm(terms @ costs - 1)), 6), costs))
    return min(fits, key=lambda fit: fit[0])[1]
