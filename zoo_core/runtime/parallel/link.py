"""The connections between ranks: commands over gloo, and tensors over gloo or HCCL."""

import os
import pickle
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from zoo_core.errors import first_line

_IDLE = timedelta(days=3650)  # a server may wait this long for its next request
_COLLECTIVE = timedelta(minutes=30)  # another rank may still be loading its weights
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


class Link:
    def __init__(
        self, store: dist.Store, index: int, count: int, device: torch.device, local: bool
    ) -> None:
        def gloo(name: str, timeout: timedelta) -> Any:
            backend: Any = dist.ProcessGroupGloo
            if not local:
                return backend(dist.PrefixStore(name, store), index, count, timeout)
            # The only way to keep it off the machine's other addresses.
            options = backend._Options()
            options._devices = [backend.create_device(hostname="127.0.0.1")]
            options._timeout = timeout
            return backend(dist.PrefixStore(name, store), index, count, options)

        self._commands = gloo("commands", _IDLE)
        if device.type == "cpu":
            self._tensors = gloo("tensors", _COLLECTIVE)
        else:
            dist.init_process_group(
                "hccl", store=store, rank=index, world_size=count, timeout=_COLLECTIVE
            )
            self._tensors = dist.group.WORLD

    def reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> None:
        _finish(lambda: self._tensors.allreduce([tensor], _OPERATIONS[how]))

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


def _finish(start: Callable[[], Any]) -> None:
    try:
        start().wait()
    except RuntimeError as error:
        raise Disconnected(first_line(error)) from error
