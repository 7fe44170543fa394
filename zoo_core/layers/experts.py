"""Routed experts: tokens are grouped by expert, and each rank runs its own experts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self, get_args

from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.layers.declarations import joined, weight
from zoo_core.layers.expert_storage import ExpertMatrices, FusedExperts, Role
from zoo_core.layers.grouped_mlp import Gating, GroupedMLP
from zoo_core.layers.mlp import MLP_NAMES
from zoo_core.layers.module import Module
from zoo_core.layers.quant_methods import QuantMethod, default_method, stored_method
from zoo_core.ops import grouping
from zoo_core.ops.activations import Activation, GatedActivation
from zoo_core.ops.tiles import tile_rows_for
from zoo_core.plugin import QuantConfig, Spec, Storage, matrix

_LARGEST_STACK_BYTES = 2**31 - 1
_STREAM_ABOVE_BYTES = 4 * 2**30


class RoutedExperts(Module):
    """`count` gated MLPs, stored under their numbers, of which each token uses `chosen`.

    `forward` takes x, a base [tokens, width] in FP32, and each token's experts and their weights
    [tokens, chosen]. It adds their weighted outputs to the base, and sums over the ranks, so the
    base is this rank's part too. With `residual`, the base is the residual stream, which every
    rank has whole. `activation` may be a `GatedActivation` of your own, which follows any `limit`.
    transformers' usual fused tensors load with no option, and `fused` describes any others.
    The other options are as for `GatedMLP`.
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
        residual: bool = False,
        quant_method: QuantMethod | None = None,
        bias: bool = False,
        activation: Activation | GatedActivation = "silu",
        fused: FusedExperts | None = None,
    ) -> None:
        self.count, self.spec, self.reduce, self.adds_residual = count, spec, reduce, residual
        matrix_bytes, self._gating = width * inner * spec.dtype.itemsize, Gating(limit, activation)
        self.banks = _banks(count, matrix_bytes, spec)
        lazy = 3 * count * matrix_bytes > _STREAM_ABOVE_BYTES
        methods = [quant_method or default_method(spec)] * count
        up, down = matrix(inner, width, storage), matrix(width, inner, storage)
        alike = methods, self.banks, lazy, bias, fused
        self._parts = [
            ExpertMatrices(role, stored, [f"{n}.{name}.weight" for n in range(count)], *alike)
            for role, name, stored in zip(get_args(Role), names, (up, up, down), strict=True)
        ]
        self.tables = weight({}, prepare=lambda: (*grouping.sorting_tables(count).values(),))
        self.sort_by_expert = grouping.sort_by_expert(count)
        self.dispatch = grouping.dispatch(width, chosen, spec.dtype)
        self.mlp = GroupedMLP(self._parts, spec, self._gating)
        self.combine = grouping.combine(width, chosen)
        if (groups := spec.ranks.groups.count) > 1:
            self.combine_groups = grouping.combine(width, groups)

    def with_quant_config(self, config: QuantConfig, prefix: str) -> Self:
        own = super().with_quant_config(config, prefix)
        parts = [
            replace(part, methods=[stored_method(config, joined(prefix, n)) for n in part.names])
            for part in self._parts
        ]
        if parts[0].fused and any(method.int8 for part in parts for method in part.methods):
            raise ZooError(
                f"the experts in {prefix} are INT8, but this model reads them only fused"
            )
        own.mlp = GroupedMLP(parts, self.spec, self._gating)
        return own

    def forward(self, x: Tensor, base: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        ranks, groups = self.spec.ranks, self.spec.ranks.groups
        base = ranks.on_first(base) if self.adds_residual else base
        if groups.count == 1:
            part = self._own_part(x, base, picks, weights)
        else:
            assert groups.dispatch
            x, picks, weights, send_back = groups.dispatch(ranks, self.count, x, picks, weights)
            served = self._own_part(x, base.new_zeros(x.shape), picks, weights)
            part = self.combine_groups(base, *send_back(served))
        return ranks.all_reduce(part) if self.reduce else part

    def _own_part(self, x: Tensor, base: Tensor, picks: Tensor, weights: Tensor) -> Tensor:
        rows, extents = self.sort_by_expert(picks.view(-1, 1), *self.tables)
        rows = rows.view(picks.shape)
        grouped = self.launch.blank([picks.numel(), x.shape[1]], self.spec.dtype)
        self.dispatch(x, rows, grouped)
        outputs = self.mlp(grouped, extents, tile_rows_for(picks.numel() // self.count))
        return self.combine(base, outputs, rows, weights)


def _banks(count: int, matrix_bytes: int, spec: Spec) -> list[range]:
    """This rank's experts in equal runs, whose stacks are no larger than PyPTO can address."""
    ranks = spec.ranks.everyone
    own, index = ranks.part(count, "the number of routed experts"), ranks.index
    most = max(1, _LARGEST_STACK_BYTES // matrix_bytes)
    size = max(n for n in range(1, min(most, own) + 1) if own % n == 0)
    return [range(first, first + size) for first in range(index * own, (index + 1) * own, size)]
