"""What fits in a card's memory. `zoo info`, `zoo bench` and the engine all ask `Room`."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from zoo_ascend.npu import STAND_IN
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.host.resources import require_memory
from zoo_core.plugin.step import PAGE_SIZE, pages_for
from zoo_runner.engine.parallel import ranks_on_this_host
from zoo_runner.engine.scheduler import STEP_TOKENS
from zoo_runner.execution.network import Network

WORKSPACE_BYTES = 1_700_000_000
"""The most that one launch should take through torch. benchmarks/races.py holds the listed models
to it, and a validation warns of any launch that takes more."""
_METADATA_BYTES = 40 * 35_000_000  # outside torch, for each of a server's compiled variants
PYPTO_BYTES = 2 * WORKSPACE_BYTES + _METADATA_BYTES
"""What a card keeps free for PyPTO. Captured graphs hold a workspace beside that of other steps."""
USABLE_SHARE = 0.9  # of a card's free memory. The rest is for activations and CANN.

PLANNED_TOKENS = 32_768
"""The context that zoo plans for, where it is told no other."""
_MOST_CACHE_TOKENS = 2**31  # kernels find a token's row by an INT32
SERVER_REQUESTS = 256
"""The default of `--max-requests`."""

_SNAPSHOT_BYTES, _SNAPSHOT_SHARE = 2**30, 1 / 16
_HOST_BYTES = 2 * 2**30  # for pages, and again for state, since other programs need the host too
_CALL_SHARE = 1 / 3  # of a card's room: for `generate`'s pages, for its state, and for `logits`
_CALL_SEQUENCES = 64


class CacheSize(NamedTuple):
    """The caches of one data-parallel group."""

    pages: int = 0
    slots: int = 0
    """How many sequences can run at once."""
    snapshots: int = 0
    """How many copies of a sequence's state the prefix cache keeps."""


def check_cache_tokens(tokens: int | None) -> None:
    if tokens is not None:
        whole_number("--cache-tokens", tokens, 2, _MOST_CACHE_TOKENS)


def usable_bytes(card_bytes: int) -> int:
    """What weights and caches may take of a card that has so much free."""
    return int(USABLE_SHARE * card_bytes) - PYPTO_BYTES


@dataclass(frozen=True)
class Room:
    """The memory that the first rank has for caches. It holds the most weights, so it decides."""

    bytes: int
    page_bytes: int
    state_bytes: int
    """For each sequence."""
    context_limit: int
    groups: int

    @classmethod
    def of(cls, network: Network, size: int) -> Self:
        costs = max(network.cache_bytes(1, 0), 1), network.cache_bytes(0, 1)
        return cls(size, *costs, network.config.context_limit, network.build.data_parallel_size)

    def bytes_of(self, size: CacheSize) -> int:
        """Padding has a page and a slot of its own."""
        states = size.slots + size.snapshots + 1
        return (size.pages + 1) * self.page_bytes + states * self.state_bytes

    def sequences(self, context: int) -> int:
        """How many of this length one group can run at once."""
        pages = pages_for(context)
        fitting = self._shared // (pages * self.page_bytes + self.state_bytes)
        return min(fitting, STEP_TOKENS, _MOST_CACHE_TOKENS // PAGE_SIZE // pages)

    def pages_beside(self, slots: int) -> int:
        """How many fit beside the state of so many sequences."""
        fitting = (self._shared - slots * self.state_bytes) // self.page_bytes
        return min(fitting, _MOST_CACHE_TOKENS // PAGE_SIZE)

    def cache_size(self, requests: int, pages: int | None = None) -> CacheSize:
        """Caches for so many requests in all the groups. State takes what the pages leave.

        It has at least a page and a slot, so it may not fit: compare its `bytes_of`.
        """
        pages = self._most_pages(requests) if pages is None else pages
        if not self.state_bytes:
            return CacheSize(pages, STEP_TOKENS)
        fitting = max((self._shared - pages * self.page_bytes) // self.state_bytes, 1)
        return CacheSize(pages, min(requests, fitting, STEP_TOKENS), min(pages, self._snapshots))

    def _most_pages(self, requests: int) -> int:
        """State takes up to half of the room, or more if it does at the planned context."""
        planned = self.sequences(min(PLANNED_TOKENS, self.context_limit))
        in_half = self._shared // 2 // max(self.state_bytes, 1)
        slots = min(-(-requests // self.groups), max(planned, in_half, 1), STEP_TOKENS)
        useful = max(requests * pages_for(self.context_limit), pages_for(PLANNED_TOKENS))
        return max(min(self.pages_beside(slots), useful), 1)

    @property
    def _snapshots(self) -> int:
        size = min(_SNAPSHOT_BYTES, int(max(self.bytes, 0) * _SNAPSHOT_SHARE))
        return size // self.state_bytes if self.state_bytes else 0

    @property
    def _shared(self) -> int:
        """What is left for the requests' pages and state."""
        return max(self.bytes - self.bytes_of(CacheSize(snapshots=self._snapshots)), 0)


class Memory:
    """Sizes an engine's caches, and refuses what cannot fit. Make it before the weights load."""

    def __init__(self, network: Network) -> None:
        self._network, self._platform = network, network.platform
        self._free_at_first = self._platform.free_memory()
        self._weight_bytes = network.model_bytes()
        usable = usable_bytes(self._free_at_first) - self._weight_bytes
        self._room = Room.of(network, usable)

    def require_weights(self, doing: str) -> None:
        self._require(self._weight_bytes, doing, "`zoo info` says how many cards it needs", 0)

    def require_caches(self, size: CacheSize) -> None:
        doing = f"a cache of {size.pages * PAGE_SIZE:,} tokens"
        remedy = "ask for fewer tokens, or use more cards"
        self._require(self._room.bytes_of(size), doing, remedy, self._weight_bytes)

    def for_server(self, requests: int, pages: int | None) -> CacheSize:
        """Without `pages`, the caches take all of a card's room."""
        if not self._platform.is_card:
            return self._on_the_host(requests, pages or pages_for(PLANNED_TOKENS))
        room = self._room
        if pages is None and self._platform.name == STAND_IN:  # its memory is really the host's
            room = replace(room, bytes=min(room.bytes, _HOST_BYTES))
        return room.cache_size(requests, pages)

    def for_call(self, needs: list[int]) -> CacheSize:
        """For requests that each need so many pages. Those that do not fit together take turns."""
        room = self._room
        if not self._platform.is_card:
            together = min(sum(needs), _HOST_BYTES // room.page_bytes)
            return self._on_the_host(len(needs), max([together, *needs]))
        # Some kernels are compiled for their cache's height, so on a card it seldom changes.
        share = int(room.bytes * _CALL_SHARE)
        usual = min(pages_for(max(room.context_limit, PLANNED_TOKENS)), share // room.page_bytes)
        return replace(room, bytes=2 * share).cache_size(_CALL_SEQUENCES, max([usual, *needs]))

    def _on_the_host(self, requests: int, pages: int) -> CacheSize:
        size = pages * self._room.page_bytes + _HOST_BYTES
        return replace(self._room, bytes=size).cache_size(requests, pages)

    def _require(self, size: int, doing: str, remedy: str, loaded: int) -> None:
        """`size` is what one rank takes. Ranks on a CPU share the host's memory."""
        platform = self._platform
        if not platform.is_card:
            require_memory(size * ranks_on_this_host(self._network.build.world_size), doing)
            return
        free = platform.free_memory()  # something else may have taken some since
        room = min(usable_bytes(self._free_at_first) - loaded, free - PYPTO_BYTES)
        if size > room:
            raise ZooError(
                f"{doing} needs {size / 1e9:,.1f} GB on device {platform.device.index} of "
                f"{platform.name}, which has {free / 1e9:,.1f} GB free of "
                f"{platform.total_memory() / 1e9:,.1f} GB. That leaves {max(room, 0) / 1e9:,.1f} "
                f"GB beside activations and PyPTO's workspace: {remedy}"
            )
