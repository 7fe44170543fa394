"""Share requests out among the data-parallel groups, each of which has its own cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

from zoo_core.plugin.step import Chunk
from zoo_runner.engine.memory import CacheSize
from zoo_runner.engine.request import Request
from zoo_runner.engine.scheduler import Scheduler
from zoo_runner.engine.snapshots import Snapshots
from zoo_runner.execution.network import Network


class Pages(NamedTuple):
    size: int
    free: int


class Schedulers:
    """One scheduler for each group. Together they look like one, and their steps run together."""

    def __init__(self, groups: Sequence[Scheduler]) -> None:
        self.groups = groups

    @classmethod
    def of(
        cls, network: Network, size: CacheSize, copy_state: Callable[[int, int, int], None]
    ) -> Self:
        """`copy_state` takes a group, and the slots to copy from and to."""

        def new(group: int) -> Scheduler:
            snapshots, drafting = None, network.spec.drafting
            if network.cache_bytes(0, 1):
                spare = range(size.slots, size.slots + size.snapshots)
                snapshots = Snapshots(spare, partial(copy_state, group))
            return Scheduler(size.pages, size.slots, drafting=drafting, snapshots=snapshots)

        return cls([*map(new, range(network.build.data_parallel_size))])

    @property
    def busy(self) -> bool:
        return any(group.busy for group in self.groups)

    @property
    def waiting(self) -> list[Request]:
        return [request for group in self.groups for request in [*group.waiting]]

    @property
    def running(self) -> list[Request]:
        return [request for group in self.groups for request in group.running]

    @property
    def preemptions(self) -> int:
        return sum(group.preemptions for group in self.groups)

    @property
    def pool(self) -> Pages:
        pools = [group.pool for group in self.groups]
        return Pages(sum(pool.size for pool in pools), sum(pool.free for pool in pools))

    def add(self, request: Request) -> None:
        """It stays in the group that has the fewest pages in hand, less those of its prefix."""
        if len(self.groups) > 1:
            costs = [group.pages_in_hand - group.pages_cached(request) for group in self.groups]
            request.group = costs.index(min(costs))
        self.groups[request.group].add(request)

    def remove(self, request: Request) -> None:
        self.groups[request.group].remove(request)

    def plan(self) -> dict[Request, Chunk]:
        return {r: chunk for group in self.groups for r, chunk in group.plan().items()}

    def settle(self, chunks: dict[Request, Chunk]) -> None:
        for number, group in enumerate(self.groups):
            group.settle({r: chunk for r, chunk in chunks.items() if r.group == number})
