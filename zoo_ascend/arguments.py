"""All that PyPTO's runtime needs of a launch's arguments: shapes, tables and shared memory."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace
from zoo_core.errors import ZooError


class Placement(NamedTuple):
    """Where an argument's bytes are. Arguments that overlap have the same `buffer`."""

    buffer: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class LaunchArguments:
    tensors: tuple[torch.Tensor, ...]
    """Meta tensors, but for copies of the tables whose values steer the launch."""
    dynamic_axes: tuple[Collection[int], ...]
    placements: tuple[Placement, ...]

    @classmethod
    def of_call(cls, call: Call) -> "LaunchArguments":
        axes = [parameter.dynamic_axes for parameter in call.signature.tensors]
        return cls.of(trace(call), call.tensors, axes)

    @classmethod
    def of(
        cls, graph: Graph, tensors: Sequence[torch.Tensor], dynamic_axes: Sequence[Collection[int]]
    ) -> "LaunchArguments":
        kept = [torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors]
        for index in graph.steering_arguments():
            if tensors[index].is_meta:
                raise ZooError(
                    f"kernel {graph.name} reads sizes or offsets from {graph.arguments[index]}, "
                    "so that argument needs values: it cannot be a meta tensor"
                )
            kept[index] = tensors[index].detach().to("cpu", copy=True)
        return cls(tuple(kept), tuple(dynamic_axes), _placements(tensors))

    @cached_property
    def digest(self) -> str:
        """Equal for two launches of a kernel that the runtime would stitch alike."""
        content = [(t.shape, t.is_meta or t.tolist()) for t in self.tensors], self.placements
        return hashlib.sha256(repr(content).encode()).hexdigest()

    def stand_ins(self) -> list[torch.Tensor]:
        """PyPTO copies every argument, but the static sizes are already compiled in."""
        return [
            torch.zeros([n if i in axes else 1 for i, n in enumerate(t.shape)], dtype=t.dtype)
            if t.is_meta
            else t
            for t, axes in zip(self.tensors, self.dynamic_axes, strict=True)
        ]


def overlapping(spans: Sequence[tuple[int, int]]) -> list[list[int]]:
    """The indices of the (start, stop) spans, in groups that overlaps join. Each starts lowest."""
    groups: list[list[int]] = []
    reached = 0
    for index in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[index]
        if not groups or start >= reached:
            groups.append([])
        groups[-1].append(index)
        reached = max(reached, stop)
    return groups


def _placements(tensors: Sequence[torch.Tensor]) -> tuple[Placement, ...]:
    """A meta tensor has no address, but views of one still share a storage."""
    memories: dict[Hashable, list[int]] = defaultdict(list)
    for index, tensor in enumerate(tensors):
        memories[tensor.untyped_storage() if tensor.is_meta else tensor.device].append(index)
    placements = {}
    for indices in memories.values():
        spans = [_span(tensors[index]) for index in indices]
        for group in overlapping(spans):
            buffer, origin = min(indices[n] for n in group), spans[group[0]][0]
            for n in group:
                placements[indices[n]] = Placement(buffer, *(at - origin for at in spans[n]))
    return tuple(placements[index] for index in range(len(tensors)))


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.untyped_storage().data_ptr() + int(tensor.storage_offset()) * tensor.itemsize
    return start, start + tensor.nbytes
