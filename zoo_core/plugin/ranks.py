"""One device's place among those that share a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from zoo_core.compat import RanksCompat
from zoo_core.errors import ZooError

Reduce = Callable[[Tensor, Literal["sum", "max"]], None]


def all_reduce_(tensor: Tensor, how: Literal["sum", "max"], reduce: Reduce) -> None:
    """A `TorchFunctionMode` sees this as one torch call, so it can defer, record or skip it."""
    if reduce is _alone:  # nothing to do, so a fused stage need not be cut here
        return
    if has_torch_function((tensor,)):
        handle_torch_function(all_reduce_, (tensor,), tensor, how, reduce)
    else:
        reduce(tensor, how)


def _alone(tensor: Tensor, how: Literal["sum", "max"]) -> None:
    """There is no other rank to hear from."""


class Dispatched(NamedTuple):
    """The tokens of all the groups that this rank's experts serve, and then padding."""

    x: Tensor
    picks: Tensor
    weights: Tensor
    send_back: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    """Their outputs -> those for this group's tokens, with the rows and weights for `combine`."""


@dataclass(eq=False)
class Groups:
    """This rank's group among the `count` that each run their own requests in data parallelism."""

    index: int = 0
    count: int = 1
    reduce: Reduce = _alone
    """Across the ranks of all the groups."""
    rows: Sequence[int] = ()
    """How many tokens each group has in the step that is running."""
    capturable: bool = False
    """Whether that step may be captured in a graph, so that nothing may be read on the host."""
    dispatch: "Callable[[Ranks, int, Tensor, Tensor, Tensor], Dispatched] | None" = None
    """An all-to-all. It takes the ranks, the number of experts, x, the picks and their weights."""

    def own(self, everyones: Tensor) -> Tensor:
        """This group's rows, out of all the groups'."""
        return everyones.narrow(0, sum(self.rows[: self.index]), self.rows[self.index])

    def spread(self, own: Tensor) -> Tensor:
        """This group's rows in their place among all the groups', with zeros for the others."""
        everyones = own.new_zeros((sum(self.rows), *own.shape[1:]))
        self.own(everyones).copy_(own)
        return everyones


@dataclass(frozen=True)
class Ranks(RanksCompat):
    """This device's `index` among the `count` that share each layer in tensor parallelism."""

    index: int = 0
    count: int = 1
    _reduce: Reduce = field(default=_alone, compare=False, repr=False)
    groups: Groups = field(default_factory=Groups, compare=False, repr=False)
    _option: str = field(default="--tensor-parallel-size", compare=False, repr=False)

    @property
    def everyone(self) -> "Ranks":
        """Its place among the ranks of all the data-parallel groups, which share routed experts."""
        groups, option = self.groups, "--data-parallel-size times --tensor-parallel-size"
        if groups.count == 1:
            return self
        index = groups.index * self.count + self.index
        return Ranks(index, groups.count * self.count, groups.reduce, _option=f"{option} =")

    def gather(self, tensor: Tensor) -> Tensor:
        """Every group's rows, in order. All ranks must call it, each with its own group's."""
        return self.everyone.all_reduce(self.groups.spread(self.on_first(tensor)))

    def part(self, size: int, what: str) -> int:
        """How many of `size` things each rank has. `what` names them in the error."""
        if size % self.count:
            raise ZooError(f"{self._option} {self.count} does not divide {what} ({size})")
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
        """Zeros on all ranks but the first, so that `all_reduce` counts the tensor once."""
        return torch.zeros_like(tensor) if self.index else tensor

    def all_reduce(self, tensor: Tensor, how: Literal["sum", "max"] = "sum") -> Tensor:
        """The ranks' sum or maximum, in place. Every rank must call it."""
        all_reduce_(tensor, how, self._reduce)
        return tensor
