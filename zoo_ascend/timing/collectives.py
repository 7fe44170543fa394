"""The cycles of a collective, by Ascend/msmodeling's model of an Atlas 800 A2.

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
    rate, latency = _rate_and_latency(ranks)
    ring = 2 * (ranks - 1) * (latency + size / ranks / rate)
    tree = 2 * (math.log2(ranks) * latency + size / rate)
    return math.ceil((START_MICROSECONDS + min(ring, tree)) * CYCLES_PER_MICROSECOND)


def all_to_all_cycles(size: int, ranks: int, stride: int) -> int:
    """`size` is the more of what a rank sends and receives. It goes by Bruck's algorithm."""
    rate, latency = _rate_and_latency(ranks, stride)
    microseconds = START_MICROSECONDS + math.log2(ranks) * latency + size / rate
    return math.ceil(microseconds * CYCLES_PER_MICROSECOND)


def collective_floor_cycles(size: int, ranks: int, stride: int = 1) -> int:
    return math.ceil(size / _link(ranks, stride).bytes_per_microsecond * CYCLES_PER_MICROSECOND)


def _rate_and_latency(ranks: int, stride: int = 1) -> tuple[float, float]:
    link = _link(ranks, stride)
    rate = link.bytes_per_microsecond * EFFICIENCY
    if link is _WITHIN_A_HOST:  # a card has a wire to each other card, and uses only its group's
        rate *= (ranks - 1) / (CARDS_IN_A_HOST - 1)
    return rate, link.latency_microseconds


def _link(ranks: int, stride: int) -> _Link:
    return _WITHIN_A_HOST if ranks * stride <= CARDS_IN_A_HOST else _BETWEEN_HOSTS
