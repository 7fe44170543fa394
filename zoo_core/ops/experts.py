"""Routed experts: tokens are grouped by expert, and each rank runs its own experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops import expert_matmuls, grouping
from zoo_core.ops.blocks import GatedMlp
from zoo_core.ops.projection import Operands
from zoo_core.plugin.layout import Checkpoint, Stored
from zoo_core.plugin.step import Launcher, Tensors, tile_rows_for

_PARTS = ("gate", "up", "down")
_LARGEST_STACK_BYTES = 2**31 - 1
_STREAM_ABOVE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class RoutedExperts:
    """`count` MLPs like `mlp`, of which each token uses `chosen`."""

    mlp: GatedMlp
    count: int
    chosen: int

    @cached_property
    def _swiglu(self) -> Operands:
        return Operands("expert_swiglu", self.mlp.width, self.mlp.spec)

    @cached_property
    def _down(self) -> Operands:
        return Operands("expert_down", self.mlp.inner, self.mlp.spec)

    @cached_property
    def _banks(self) -> list[range]:
        """This rank's experts in equal runs, whose stacks are no larger than PyPTO can address."""
        ranks = self.mlp.spec.ranks
        own = ranks.part(self.count, "the number of routed experts")
        most = max(1, _LARGEST_STACK_BYTES // self._matrix_bytes)
        size = max(n for n in range(1, min(most, own) + 1) if own % n == 0)
        firsts = range(ranks.index * own, (ranks.index + 1) * own, size)
        return [range(first, first + size) for first in firsts]

    @property
    def _matrix_bytes(self) -> int:
        return self.mlp.width * self.mlp.inner * self.mlp.spec.dtype.itemsize

    def layout(self, prefix: str) -> dict[str, Stored]:
        experts = (self.mlp.layout(f"{prefix}.{expert}") for expert in range(self.count))
        return {name: stored for expert in experts for name, stored in expert.items()}

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        def stacks(experts: Sequence[int]) -> Tensors:
            loaded: Tensors = {}
            for part, stored in zip(_PARTS, self.mlp.stored_as, strict=True):
                names = [f"{prefix}.{expert}.{stored}.weight" for expert in experts]
                stack = checkpoint.stack(names, self.mlp.spec.projection_dtype)
                loaded |= self._swiglu.loaded(f"expert_{part}_{experts[0]}", stack)
            return loaded

        tables = grouping.sorting_tables(self.count)
        if checkpoint.streaming and 3 * self.count * self._matrix_bytes > _STREAM_ABOVE_BYTES:
            return {"read_experts": stacks, **tables}
        for bank in self._banks:
            tables |= stacks(bank)
        return tables

    def kernels(self) -> dict[str, Kernel]:
        mlp, dtype, sizes = self.mlp, self.mlp.spec.dtype, (self.mlp.width, self.mlp.inner)
        mlp.spec.ranks.part(self.count, "the number of routed experts")
        if mlp.spec.int8:
            swiglu = expert_matmuls.int8_expert_swiglu(*sizes, dtype, mlp.limit)
            down = expert_matmuls.int8_expert_down(*sizes)
        else:
            swiglu = expert_matmuls.expert_swiglu(*sizes, dtype, mlp.limit)
            down = expert_matmuls.expert_down(*sizes, dtype)
        return {
            "sort_by_expert": grouping.sort_by_expert(self.count),
            "dispatch": grouping.dispatch(mlp.width, self.chosen, dtype),
            **self._swiglu.kernels(),
            "expert_swiglu": swiglu,
            **self._down.kernels(),
            "expert_down": down,
            "combine": grouping.combine(mlp.width, self.chosen),
        }

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        base: Tensor,
        picks: Tensor,
        shares: Tensor,
        weights: Tensors,
    ) -> Tensor:
        """base + the sum of each token's picked experts on this rank, weighted by their shares."""
        spec, tables = self.mlp.spec, (weights["expert_ids"], weights["earlier_pairs"])
        rows, extents = launch("sort_by_expert", picks.view(-1, 1), *tables)
        rows = rows.view(picks.shape)
        grouped = launch.blank([picks.numel(), self.mlp.width], spec.dtype)
        launch("dispatch", x, rows, grouped)
        inputs = self._swiglu.of_activations(launch, grouped)
        inner = launch.blank([len(grouped), self.mlp.inner], spec.dtype)
        outputs = launch.blank(grouped.shape, torch.float32)
        if spec.int8:  # every row is quantised, also those of experts that have not run
            inner.zero_()
        if spec.ranks.count > 1:  # the other ranks' experts add nothing here
            outputs.zero_()
        tile_rows = tile_rows_for(picks.numel() // self.count)
        for stacks, bank in self._batches(launch, weights, extents):
            own = extents[:, bank.start : bank.stop].contiguous()
            gates, ups, downs = (
                self._swiglu.of_weights(f"expert_{part}_{bank.start}", stacks) for part in _PARTS
            )
            launch("expert_swiglu", *inputs, *gates, *ups, own, inner, tile_rows=tile_rows)
            activations = self._down.of_activations(launch, inner)
            launch("expert_down", *activations, *downs, own, outputs, tile_rows=tile_rows)
        total: Tensor = launch("combine", base, outputs, rows, shares)
        return total

    def _batches(
        self, launch: Launcher, weights: Tensors, extents: Tensor
    ) -> Iterator[tuple[Tensors, range]]:
        """Each bank of experts; or, when streaming, only those reached, one at a time."""
        for bank in self._banks:
            if "read_experts" not in weights:
                yield weights, bank
                continue
            for expert in filter(extents[1].tolist().__getitem__, bank):
                stacks = weights["read_experts"]([expert]).items()
                yield {name: launch.place(s) for name, s in stacks}, range(expert, expert + 1)
