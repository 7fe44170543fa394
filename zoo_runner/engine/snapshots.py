"""Copies of a sequence's state at page edges, so that a model with state can share prefixes."""

from collections import OrderedDict
from collections.abc import Callable, Sequence


class Snapshots:
    """Each lies in a spare slot of the caches, under the key of its prefix's last page."""

    def __init__(self, slots: range, copy: Callable[[int, int], None]) -> None:
        """`copy` takes one slot's state to another."""
        self._free, self._copy = list(slots), copy
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first

    def longest(self, keys: Sequence[bytes]) -> int:
        """The most of these pages after which there is a snapshot."""
        return max((count for count, key in enumerate(keys, 1) if key in self._slots), default=0)

    def restore(self, key: bytes, slot: int) -> None:
        self._slots.move_to_end(key)
        self._copy(self._slots[key], slot)

    def save(self, key: bytes, slot: int) -> None:
        if key not in self._slots and (self._free or self._slots):
            spare = self._free.pop() if self._free else self._slots.popitem(last=False)[1]
            self._copy(slot, spare)
            self._slots[key] = spare
