"""Routed experts: tokens are grouped by expert, and each rank runs its own experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from zoo_core.layers.mlp import MLP_NAMES
from zoo_core.layers.module import Module, Weight, joined, weight
from zoo_core.layers.quantizer import Quantizer, operand
from zoo_core.layers.typed_experts import TypedExperts
from zoo_core.ops import grouping
from zoo_core.ops.expert_matmuls import expert_down, expert_swiglu
from zoo_core.ops.tiles import tile_rows_for
from zoo_core.plugin import Checkpoint, Spec, Storage, StoredTypes, Tensors, matrix

_LARGEST_STACK_BYTES = 2**31 - 1
_STREAM_ABOVE_BYTES = 4 * 2**30


@dataclass(frozen=True)
class _Stacks(Weight):
    """This rank's experts: for each bank, a stack of gates, one of ups and one of downs.

    If they are `too_large` to hold while streaming, it is a function that reads a bank instead.
    """

    banks: Sequence[range] = ()
    too_large: bool = False

    def load(self, checkpoint: Checkpoint, names: list[str], key: str) -> Tensors:
        def read(bank: range) -> list[Any]:
            own = names[3 * bank.start : 3 * bank.stop]
            return [self.prepare(checkpoint, own[part::3]) for part in range(3)]

        if checkpoint.streaming and self.too_large:
            return {key: read}
        return {
            f"{key}.{bank.start}.{part}.{number}": tensor
            for bank in self.banks
            for part, stack in enumerate(read(bank))
            for number, tensor in enumerate(stack)
        }

    def among(self, weights: Tensors, key: str) -> Any:
        return weights.get(key) or {
            bank: [Weight.among(self, weights, f"{key}.{bank.start}.{part}") for part in range(3)]
            for bank in self.banks
        }


class _Matmul(Module):
    names_kernels = True

    def __init__(self, quantizer: Quantizer, kernel: Any) -> None:
        self.quantizer, self.kernel = quantizer, kernel


class RoutedExperts(Module):
    """`count` gated MLPs, stored under their numbers, of which each token uses `chosen`.

    `forward` takes x, a base [tokens, width] in FP32, and each token's experts and their weights
    [tokens, chosen]. It adds their weighted outputs to the base, and sums over the ranks, so the
    base is this rank's part too. The options are as for `GatedMLP`.
    """

    def __init__(
        self,
        width: int,
        inner: int,
        count: int,
        chosen: int,
        spec: Spec,
        *,
        limit: float | None = None,
        reduce: bool = True,
        names: Sequence[str] = MLP_NAMES,
        storage: Storage = "fp8",
    ) -> None:
        self.inner, self.count, self.spec, self.reduce = inner, count, spec, reduce
        matrix_bytes, dtype = width * inner * spec.dtype.itemsize, spec.dtype
        self.banks = _banks(count, matrix_bytes, spec)
        up, down = matrix(inner, width, storage), matrix(width, inner, storage)
        expert = dict(zip(names, (up, up, down), strict=True))
        self._matrices = {
            f"{n}.{name}.weight": stored for n in range(count) for name, stored in expert.items()
        }
        self._width, self._limit = width, limit
        self._too_large = 3 * count * matrix_bytes > _STREAM_ABOVE_BYTES
        self.tables = weight({}, prepare=lambda: (*grouping.sorting_tables(count).values(),))
        self.sort_by_expert = grouping.sort_by_expert(count)
        self.dispatch = grouping.dispatch(width, chosen, dtype)
        self.apart: Module | None = None
        self._declare(spec)
        self.combine = grouping.combine(width, chosen)

    def _declare(self, spec: Spec, coded: bool = False) -> None:
        """The experts' matmuls. If `coded`, the checkpoint has their codes."""
        width, inner, dtype, self.spec = self._width, self.inner, spec.dtype, spec

        def load(checkpoint: Checkpoint, names: list[str]) -> tuple[Tensor, ...]:
            if not coded:
                return operand(checkpoint.stack(names, spec.projection_dtype), spec)
            stored = checkpoint.codes(names)
            return stored.codes, stored.scales[None]

        self.stacks: Any = _Stacks(
            self._matrices, dtype, load, banks=self.banks, too_large=self._too_large
        )
        swiglu = expert_swiglu(width, inner, dtype, self._limit, spec.int8)
        self.expert_swiglu: Any = _Matmul(Quantizer(width, spec), swiglu)
        down = expert_down(width, inner, dtype, spec.int8)
        self.expert_down: Any = _Matmul(Quantizer(inner, spec), down)

    def typed(self, types: StoredTypes, prefix: str) -> Self:
        own = super().typed(types, prefix)
        matrices = [(n, s, types.rounding(joined(prefix, n))) for n, s in self._matrices.items()]
        roundings = {rounding for *_, rounding in matrices}
        if roundings in ({None}, {"dynamic"}):
            coded = roundings == {"dynamic"}
            own._declare(replace(self.spec, int8=coded), coded)
            return own
        options: dict[str, Any] = {"limit": self._limit, "too_large": self._too_large}
        own.apart = TypedExperts(matrices, self.banks, self.spec, **options)
        own.stacks = own.expert_swiglu = own.expert_down = None
        return own

    def forward(self, x: Tensor, base: Tensor, picks: Tensor, weights: Tensor) -> Any:
        ranks, groups = self.spec.ranks, self.spec.ranks.groups
        if groups.count == 1:
            part = self._own_part(x, base, picks, weights)
            return ranks.sum(part) if self.reduce else part
        # In data parallelism, each rank's experts serve the tokens of all the groups.
        x, picks, weights = map(ranks.gather, (x, picks, weights))
        part = self._own_part(x, groups.spread(base), picks, weights)
        whole = groups.own(ranks.everyone.sum(part))
        return whole if self.reduce else ranks.on_first(whole)

    def _own_part(self, x: Tensor, base: Tensor, picks: Tensor, weights: Tensor) -> Any:
        spec, blank = self.spec, self.launch.blank
        rows, extents = self.sort_by_expert(picks.view(-1, 1), *self.tables)
        rows = rows.view(picks.shape)
        grouped = blank([picks.numel(), x.shape[1]], spec.dtype)
        self.dispatch(x, rows, grouped)
        tile_rows = tile_rows_for(picks.numel() // self.count)
        if self.apart:
            return self.combine(base, self.apart(grouped, extents, tile_rows), rows, weights)
        inputs = self.expert_swiglu.quantizer(grouped)
        inner = blank([len(grouped), self.inner], spec.dtype)
        outputs = blank(grouped.shape, torch.float32)
        if spec.int8:  # every row is quantised, also those of experts that have not run
            inner.zero_()
        if spec.ranks.everyone.count > 1:  # the other ranks' experts add nothing here
            outputs.zero_()
        for banks in self._rounds(extents):
            own = [extents[:, bank.start : bank.stop].split(1) for bank, _ in banks]
            for (_, (gates, ups, _)), runs in zip(banks, own, strict=True):
                self.expert_swiglu.kernel(*inputs, *gates, *ups, *runs, inner, tile_rows=tile_rows)
            activations = self.expert_down.quantizer(inner)
            for (_, (_, _, downs)), runs in zip(banks, own, strict=True):
                self.expert_down.kernel(*activations, *downs, *runs, outputs, tile_rows=tile_rows)
        return self.combine(base, outputs, rows, weights)

    def _rounds(self, extents: Tensor) -> Iterator[list[tuple[range, list[Any]]]]:
        """All the banks at once; or, when streaming, the experts that are reached, one by one."""
        if not callable(self.stacks):
            yield list(self.stacks.items())
            return
        counts = extents[1].tolist()
        for one in (range(n, n + 1) for bank in self.banks for n in bank if counts[n]):
            yield [(one, [[*map(self.launch.place, stack)] for stack in self.stacks(one)])]


def _banks(count: int, matrix_bytes: int, spec: Spec) -> list[range]:
    """This rank's experts in equal runs, whose stacks are no larger than PyPTO can address."""
    ranks = spec.ranks.everyone
    own, index = ranks.part(count, "the number of routed experts"), ranks.index
    most = max(1, _LARGEST_STACK_BYTES // matrix_bytes)
    size = max(n for n in range(1, min(most, own) + 1) if own % n == 0)
    return [range(first, first + size) for first in range(index * own, (index + 1) * own, size)]
