"""Routed experts. Tokens are grouped by expert, and an expert with no tokens is never read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC
from torch import Tensor

from zoo_core.checkpoint.layout import Stored
from zoo_core.checkpoint.reader import Checkpoint
from zoo_core.graph.call import Kernel
from zoo_core.ops import grouping
from zoo_core.ops.blocks import GatedMlp
from zoo_core.ops.linear import Columns, gated, multiply, weight_block
from zoo_core.ops.tiles import Index, Tile, pypto_dtype, tuned
from zoo_core.step import Launcher, Tensors, tile_rows_for

_STACKS = ("expert_gate", "expert_up", "expert_down")
_LARGEST_STACK_BYTES = 2**31 - 1
_STREAM_ABOVE_BYTES = 4 * 2**30


def _expert_rows(x: Tile, extents: Tile, expert: Index, offset: Index, count: int) -> Tile:
    valid = [(extents[1, expert] - offset).min(count), x.shape[1]]
    return pypto.view(x, [count, x.shape[1]], [extents[0, expert] + offset, 0], valid_shape=valid)


def expert_swiglu(mlp: GatedMlp) -> Kernel:
    """(sorted rows, stacked gates, stacked ups, extents) -> each row's expert's activation."""
    width, inner, limit, element = mlp.width, mlp.inner, mlp.limit, pypto_dtype(mlp.dtype)
    columns = Columns.widest(inner)

    @pypto.frontend.jit(**tuned())
    def expert_swiglu(
        x: pypto.Tensor([DYNAMIC, width], element),
        gates: pypto.Tensor([STATIC, width], element),
        ups: pypto.Tensor([STATIC, width], element),
        extents: pypto.Tensor([2, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, inner], element),
        tile_rows: int,
    ):
        for expert in pypto.loop(extents.shape[1]):
            for column in pypto.loop(0, inner, columns.block):
                for offset in pypto.loop(0, extents[1, expert], tile_rows):
                    rows = _expert_rows(x, extents, expert, offset, tile_rows)
                    block = (expert, inner, column, columns)
                    gate = multiply(rows, weight_block(gates, *block), columns)
                    up = multiply(rows, weight_block(ups, *block), columns)
                    out[extents[0, expert] + offset :, column:] = pypto.cast(
                        gated(gate, up, limit), element
                    )

    return expert_swiglu


def expert_down(mlp: GatedMlp) -> Kernel:
    """(activations, stacked down projections, extents) -> each row's expert's output, in FP32."""
    width, inner, element = mlp.width, mlp.inner, pypto_dtype(mlp.dtype)
    columns = Columns.widest(width)

    @pypto.frontend.jit(**tuned())
    def expert_down(
        x: pypto.Tensor([DYNAMIC, inner], element),
        downs: pypto.Tensor([STATIC, inner], element),
        extents: pypto.Tensor([2, DYNAMIC], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for expert in pypto.loop(extents.shape[1]):
            for column in pypto.loop(0, width, columns.block):
                for offset in pypto.loop(0, extents[1, expert], tile_rows):
                    rows = _expert_rows(x, extents, expert, offset, tile_rows)
                    weights = weight_block(downs, expert, width, column, columns)
                    out[extents[0, expert] + offset :, column:] = multiply(rows, weights, columns)

    return expert_down


@dataclass(frozen=True)
class RoutedExperts:
    """`count` MLPs like `mlp`, of which each token uses `chosen`."""

    mlp: GatedMlp
    count: int
    chosen: int

    def layout(self, prefix: str) -> dict[str, Stored]:
        experts = (self.mlp.layout(f"{prefix}.{expert}") for expert in range(self.count))
        return {name: stored for expert in experts for name, stored in expert.items()}

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        def stacks(experts: Sequence[int]) -> list[Tensor]:
            names = (
                [f"{prefix}.{e}.{part}.weight" for e in experts] for part in self.mlp.stored_as
            )
            return [checkpoint.stack(matrices, self.mlp.dtype) for matrices in names]

        tables = grouping.sorting_tables(self.count)
        size = 3 * self.count * self.mlp.width * self.mlp.inner * self.mlp.dtype.itemsize
        if checkpoint.streaming and size > _STREAM_ABOVE_BYTES:
            return {"read_experts": stacks, **tables}
        for bank in self._banks():
            tables |= {f"{n}_{bank.start}": s for n, s in zip(_STACKS, stacks(bank), strict=True)}
        return tables

    def _banks(self) -> list[range]:
        """Equal runs of experts, each stacked into tensors no larger than PyPTO can address."""
        most = max(
            1, _LARGEST_STACK_BYTES // (self.mlp.width * self.mlp.inner * self.mlp.dtype.itemsize)
        )
        size = max(n for n in range(1, min(most, self.count) + 1) if self.count % n == 0)
        return [range(first, first + size) for first in range(0, self.count, size)]

    def kernels(self) -> dict[str, Kernel]:
        return {
            "sort_by_expert": grouping.sort_by_expert(self.count),
            "dispatch": grouping.dispatch(self.mlp.width, self.chosen, self.mlp.dtype),
            "expert_swiglu": expert_swiglu(self.mlp),
            "expert_down": expert_down(self.mlp),
            "combine": grouping.combine(self.mlp.width, self.chosen),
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
        """base + the sum of each token's picked experts, weighted by their shares."""
        tables = (weights["expert_ids"], weights["earlier_pairs"])
        rows, extents = launch("sort_by_expert", picks.view(-1, 1), *tables)
        rows = rows.view(picks.shape)
        grouped = launch.blank([picks.numel(), self.mlp.width], self.mlp.dtype)
        launch("dispatch", x, rows, grouped)
        tile_rows = tile_rows_for(picks.numel() // self.count)
        inner = launch.blank([len(grouped), self.mlp.inner], self.mlp.dtype)
        outputs = launch.blank(grouped.shape, torch.float32)
        for (gates, ups, downs), own in self._batches(launch, weights, extents):
            launch("expert_swiglu", grouped, gates, ups, own, inner, tile_rows=tile_rows)
            launch("expert_down", inner, downs, own, outputs, tile_rows=tile_rows)
        total: Tensor = launch("combine", base, outputs, rows, shares)
        return total

    def _batches(
        self, launch: Launcher, weights: Tensors, extents: Tensor
    ) -> Iterator[tuple[list[Tensor], Tensor]]:
        """Each bank of experts; or, when streaming, only those reached, one at a time."""
        if "read_experts" not in weights:
            for bank in self._banks():
                own = extents[:, bank.start : bank.stop].contiguous()
                yield [weights[f"{name}_{bank.start}"] for name in _STACKS], own
            return
        for expert in extents[1].nonzero().flatten().tolist():
            stacks = [launch.place(stack) for stack in weights["read_experts"]([expert])]
            yield stacks, extents[:, expert : expert + 1].contiguous()
