"""One device's place among those that share a model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from zoo_core.errors import ZooError

Reduce = Callable[[Tensor, Literal["sum", "max"]], None]


@dataclass(frozen=True)
class Ranks:
    """This device's `index` among the `count` that share each layer in tensor parallelism."""

    index: int = 0
    count: int = 1
    _reduce: Reduce = field(default=lambda tensor, how: None, compare=False, repr=False)

    def part(self, size: int, what: str) -> int:
        """How many of `size` things each rank has. `what` names them in the error."""
        if size % self.count:
            raise ZooError(f"--tensor-parallel-size {self.count} does not divide {what} ({size})")
        return size // self.count

    def part_or_copy(self, size: int, what: str) -> int:
        """As `part`; but with more ranks than things, neighbours each keep a copy of one."""
        return 1 if self.count % size == 0 else self.part(size, what)

    def shard(self, tensor: Tensor, axis: int = 0, parts: int | None = None) -> Tensor:
        """This rank's run of an axis. With fewer `parts` than ranks, neighbours share one."""
        parts = min(parts or self.count, self.count)
        if parts == 1:
            return tensor
        own = tensor.chunk(parts, axis)[self.index * parts // self.count]
        return own.clone(memory_format=torch.contiguous_format)  # a view would keep the whole

    def on_first(self, tensor: Tensor) -> Tensor:
        """Zeros on all ranks but the first, so that a `sum` counts the tensor once."""
        return torch.zeros_like(tensor) if self.index else tensor

    def sum(self, tensor: Tensor) -> Tensor:
        """All-reduce to the sum, in place. Every rank must call it."""
        self._reduce(tensor, "sum")
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """All-reduce to the maximum, in place. Every rank must call it."""
        self._reduce(tensor, "max")
        return tensor

    share, once = shard, on_first  # their names in the first release
