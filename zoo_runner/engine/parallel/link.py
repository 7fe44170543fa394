"""The connections between ranks: commands over gloo, and tensors over gloo or HCCL."""

import os
import pickle
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from zoo_ascend.platform import Platform
from zoo_core.errors import ZooError, first_line
from zoo_core.plugin.ranks import Groups, Ranks
from zoo_runner.execution.build import Build
from zoo_runner.execution.token_dispatcher import Splits, TokenDispatcher

_IDLE = timedelta(days=3650)  # a server may wait this long for its next request
_COLLECTIVE = timedelta(minutes=30)  # another rank may still be loading its weights
_CLOSE_SECONDS = 10
_OPERATIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


class Disconnected(Exception):
    """Another rank went away."""


def launched_rank() -> tuple[int, int] | None:
    """This process's rank and the number of ranks, if torchrun started it."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        return None
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def launchers_store() -> dist.Store:
    store, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore("zoo", store)


def require_a_free_process_group(platform: Platform) -> None:
    if platform.is_card and dist.is_initialized():
        raise ZooError(
            "a model on several cards needs torch.distributed's default process group, which "
            "is in use: close any other such model in this process first"
        )


class Link:
    """Rank `index` of a build's. Neighbours make up a data-parallel group."""

    def __init__(
        self, store: dist.Store, index: int, build: Build, platform: Platform, local: bool
    ) -> None:
        world, size = range(build.world_size), build.tensor_parallel_size
        groups = [world[first : first + size] for first in world[::size]]

        def gloo(name: str, ranks: range, timeout: timedelta) -> Any:
            backend: Any = dist.ProcessGroupGloo
            place = dist.PrefixStore(name, store), ranks.index(index), len(ranks)
            if not local:
                return backend(*place, timeout)
            # The only way to keep it off the machine's other addresses.
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
            options._timeout = timeout
            return backend(*place, options)

        self._commands = gloo("commands", world, _IDLE)
        self._over_hccl = platform.is_card
        if not self._over_hccl:
            self._tensors = gloo("tensors", world, _COLLECTIVE)
        else:
            dist.init_process_group(
                "hccl", store=store, rank=index, world_size=len(world), timeout=_COLLECTIVE
            )
            self._tensors = dist.group.WORLD
        self._peers, self._world = world[index % size :: size], world
        own = index // size
        if len(groups) == 1 or size == 1:  # a rank that is alone in its group never reduces in it
            self._group = self._tensors
        elif self._over_hccl:  # every rank takes part in making each group
            self._group = [dist.new_group([*ranks], _COLLECTIVE) for ranks in groups][own]
        else:
            self._group = gloo(f"group {own}", groups[own], _COLLECTIVE)

    def close(self) -> None:
        """Free the default process group for another model."""
        if self._over_hccl:
            self._over_hccl = False
            # It waits for queued collectives, and those with a dead rank never end.
            closing = threading.Thread(target=dist.destroy_process_group, daemon=True)
            closing.start()
            closing.join(_CLOSE_SECONDS)

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> None:
        """Within this rank's group."""
        _finish(lambda: self._group.allreduce([tensor], _OPERATIONS[how]))

    def reduce_everywhere(self, tensor: Tensor, how: Literal["sum", "max"]) -> None:
        _finish(lambda: self._tensors.allreduce([tensor], _OPERATIONS[how]))

    def all_to_all(self, out: Tensor, rows: Tensor, received: Splits, sent: Splits) -> None:
        """With the rank that has this one's place in each group."""
        by_rank = (dict(zip(self._peers, own, strict=True)) for own in (received, sent))
        splits = [[own.get(rank, 0) for rank in self._world] for own in by_rank]
        _finish(lambda: self._tensors.alltoall_base(out, rows, *splits, dist.AllToAllOptions()))

    def copy_from_lead(self, tensor: Tensor) -> None:
        _finish(lambda: self._tensors.broadcast(tensor, 0))

    def send(self, command: object) -> None:
        payload = torch.frombuffer(bytearray(pickle.dumps(command)), dtype=torch.uint8)
        self._broadcast(torch.tensor([len(payload)]))
        self._broadcast(payload)

    def receive(self) -> Any:
        size = self._broadcast(torch.zeros(1, dtype=torch.int64))
        return pickle.loads(self._broadcast(torch.empty(int(size), dtype=torch.uint8)).numpy().data)

    def _broadcast(self, tensor: Tensor) -> Tensor:
        _finish(lambda: self._commands.broadcast(tensor, 0))
        return tensor


def ranks_of(index: int, build: Build, link: Callable[[], Link]) -> Ranks:
    """A network is built before its ranks connect, so the link is looked up at each use."""
    group, within = divmod(index, size := build.tensor_parallel_size)
    groups = Groups(group, build.data_parallel_size, lambda *a: link().reduce_everywhere(*a))
    groups.dispatch = TokenDispatcher(lambda *a: link().all_to_all(*a))
    if size == 1:
        return Ranks(groups=groups)
    return Ranks(within, size, lambda tensor, how: link().reduce(tensor, how), groups)


def _finish(start: Callable[[], Any]) -> None:
    try:
        start().wait()
    except RuntimeError as error:
        raise Disconnected(first_line(error)) from error
