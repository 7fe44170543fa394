"""The cache's pages: who uses each, and which still hold a prefix that a later prompt may share."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class PagePool:
    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(size))  # next taken first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        """Pages to write. Those that hold no prefix go first, then the least recently used."""
        pages = [self._free.popitem(last=False)[0] for _ in range(count)]
        for page in pages:
            self._users[page] = 1
            if page in self._keys:
                del self._pages[self._keys.pop(page)]
        return pages

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known prefix, to read."""
        pages = []
        for key in keys:
            if (page := self._pages.get(key)) is None:
                break
            self._users[page] += 1
            self._free.pop(page, None)
            pages.append(page)
        return pages

    def known(self, keys: Iterable[bytes]) -> int:
        """How many pages `share` would give."""
        return len([*takewhile(self._pages.__contains__, keys)])

    def publish(self, page: int, key: bytes) -> None:
        """The page is full, and will not be written again."""
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def release(self, pages: Sequence[int]) -> None:
        for page in reversed(pages):  # a prefix's end is of no use without its start
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._keys)
