"""The cycles of an all-reduce, by Ascend/msmodeling's model of an Atlas 800 A2.

Its authors mark the start, the latencies and the efficiency as unconfirmed.
"""

import math
from typing import NamedTuple

from zoo_core.ops.chip import CYCLES_PER_MICROSECOND

CARDS_IN_A_HOST = 8
START_MICROSECONDS, EFFICIENCY = 10, 0.7


class _Link(NamedTuple):
    bytes_per_microsecond: float
    latency_microseconds: float


_WITHIN_A_HOST, _BETWEEN_HOSTS = _Link(196e3, 0.5), _Link(25e3, 1.5)


def all_reduce_cycles(size: int, ranks: int) -> int:
    """Of `size` bytes on each rank, by the quicker of a ring and a tree."""
    link = _link(ranks)
    rate, latency = link.bytes_per_microsecond * EFFICIENCY, link.latency_microseconds
    if link is _WITHIN_A_HOST:  # a card has a wire to each other card, and uses only its group's
        rate *= (ranks - 1) / (CARDS_IN_A_HOST - 1)
    ring = 2 * (ranks - 1) * (latency + size / ranks / rate)
    tree = 2 * (math.log2(ranks) * latency + size / rate)
    return math.ceil((START_MICROSECONDS + min(ring, tree)) * CYCLES_PER_MICROSECOND)


def collective_floor_cycles(size: int, ranks: int) -> int:
    return math.ceil(size / _link(ranks).bytes_per_microsecond * CYCLES_PER_MICROSECOND)


def _link(ranks: int) -> _Link:
    return _WITHIN_A_HOST if ranks <= CARDS_IN_A_HOST else _BETWEEN_HOSTS
