"""The "hccl" backend of torch.distributed, for ranks on one machine. gloo moves the bytes."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from zoo_ascend.stand_in.memory import CardTensor, on_host
from zoo_ascend.stand_in.stream import STREAM


class _Queued(dist.Work):  # type: ignore[misc]
    """As HCCL's, it neither blocks nor raises: a failure shows when the host next waits."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


class ProcessGroupHCCL(dist.ProcessGroup):  # type: ignore[misc]
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        gloo = dist.ProcessGroupGloo
        options = gloo._Options()  # the only way to keep it off the machine's other addresses
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timeout
        self._gloo = gloo(store, rank, size, options)

    def getBackendName(self) -> str:
        return "hccl"

    def allreduce(self, tensors: Tensor | Sequence[Tensor], *how: Any) -> _Queued:
        return _queue(self._gloo.allreduce, tensors, how)

    def broadcast(self, tensors: Tensor | Sequence[Tensor], *root: Any) -> _Queued:
        return _queue(self._gloo.broadcast, tensors, root)

    def alltoall_base(self, out: Tensor, rows: Tensor, *splits_and_options: Any) -> _Queued:
        return _queue(
            lambda both: self._gloo.alltoall_base(*both, *splits_and_options), [out, rows]
        )

    def barrier(self, *_: object, **__: object) -> _Queued:
        STREAM.submit_unawaited(lambda: self._gloo.barrier().wait())
        STREAM.synchronise("a barrier")
        return _Queued()


def _queue(
    start: Callable[..., Any], tensors: Tensor | Sequence[Tensor], rest: Any = ()
) -> _Queued:
    listed = [tensors] if isinstance(tensors, Tensor) else tensors
    if not all(isinstance(tensor, CardTensor) for tensor in listed):
        raise RuntimeError("HCCL takes only tensors that are on npu")
    hosts = on_host(tensors) if isinstance(tensors, Tensor) else [*map(on_host, tensors)]
    STREAM.submit_unawaited(lambda: start(hosts, *rest).wait())
    return _Queued()


def register_backend() -> None:
    dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])
