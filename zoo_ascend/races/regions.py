"""Boxes of elements in memory, and which of them overlap."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Region:
    """The elements from `start` up to `stop`, on each axis, of a tensor that is at `address`."""

    address: int
    itemsize: int
    shape: tuple[int, ...]
    start: tuple[int, ...]
    stop: tuple[int, ...]

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.start, self.stop, strict=True))}]"

    @property
    def layout(self) -> object:
        """Regions that have the same one can be compared axis by axis."""
        return self.address, self.itemsize, self.shape[1:]

    @cached_property
    def strides(self) -> list[int]:
        return [self.itemsize * math.prod(self.shape[n + 1 :]) for n in range(len(self.shape))]

    @property
    def span(self) -> tuple[int, int]:
        """Its first byte, and the one after its last."""
        first = sum(at * stride for at, stride in zip(self.start, self.strides, strict=True))
        last = sum((at - 1) * stride for at, stride in zip(self.stop, self.strides, strict=True))
        return self.address + first, self.address + last + self.itemsize

    def within(self, other: "Region") -> "Region":
        """The part that it shares with `other`, or all of it if their axes differ."""
        if self.layout != other.layout:
            return self
        start, stop = map(max, self.start, other.start), map(min, self.stop, other.stop)
        return Region(self.address, self.itemsize, self.shape, tuple(start), tuple(stop))

    def shares_a_byte(self, other: "Region") -> bool:
        (mine, length), (theirs, their_length) = self._runs, other._runs
        next_run = np.searchsorted(theirs, mine - their_length, side="right")
        exists = next_run < len(theirs)
        return bool((theirs[next_run[exists]] < mine[exists] + length).any())

    @cached_property
    def _runs(self) -> tuple[NDArray[np.int64], int]:
        """The first byte of each stretch of contiguous memory, in order, and their length."""
        extents = [b - a for a, b in zip(self.start, self.stop, strict=True)]
        cut = max((n for n, size in enumerate(self.shape) if extents[n] < size), default=0)
        firsts = np.array([self.span[0]])
        for extent, stride in zip(extents[:cut], self.strides, strict=False):
            firsts = (firsts[:, None] + np.arange(extent) * stride).ravel()
        return firsts, extents[cut] * self.strides[cut]


def overlaps(regions: Sequence[Region], chosen: Sequence[int]) -> Iterator[tuple[int, int]]:
    """For each chosen index, those of all the regions that share a byte with it, itself too."""
    numbers: dict[object, int] = {}
    layouts = np.array([numbers.setdefault(region.layout, len(numbers)) for region in regions])
    lows, highs = np.array([region.span for region in regions]).T
    rank = max(len(region.shape) for region in regions)
    starts = np.array([r.start + (0,) * (rank - len(r.start)) for r in regions])
    stops = np.array([r.stop + (1,) * (rank - len(r.stop)) for r in regions])
    for one in chosen:
        near = np.flatnonzero((lows < highs[one]) & (highs > lows[one]))
        alike = layouts[near] == layouts[one]
        meet = ((starts[near] < stops[one]) & (stops[near] > starts[one])).all(axis=1)
        for other in near[alike & meet].tolist():
            yield one, other
        for other in near[~alike].tolist():
            if regions[one].shares_a_byte(regions[other]):
                yield one, other
