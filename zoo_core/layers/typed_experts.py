"""Experts of an INT8 checkpoint that are static, or that differ in type among themselves.

Each of their three projections is then a matmul of its own, for each run of experts of one type.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from zoo_core.layers.module import CustomWeight, Module, joined
from zoo_core.layers.quantizer import Quantizer
from zoo_core.ops.expert_matmuls import expert_down
from zoo_core.ops.stored_int8 import expert_bias, expert_static_codes, gated_product
from zoo_core.plugin import Checkpoint, Spec, Stored
from zoo_core.plugin.quantization import Rounding


class _Run(Module):
    """One projection of some neighbouring experts. It writes their rows of `out`."""

    _stored_name = ""

    def __init__(
        self,
        matrices: Mapping[str, Stored],
        experts: range,
        rounding: Rounding,
        spec: Spec,
        too_large: bool,
    ) -> None:
        spec, static = replace(spec, int8=bool(rounding)), rounding == "static"
        self.experts, (outputs, inputs) = experts, next(iter(matrices.values())).shape

        def read(checkpoint: Checkpoint, names: list[str], some: range) -> tuple[Tensor, ...]:
            names = [names[expert - experts.start] for expert in some]
            if not rounding:
                return (checkpoint.stack(names, spec.dtype),)
            stored = checkpoint.codes(names)
            more = [stored.bias.view(-1, outputs), *stored.input_ranges(inputs)] if static else []
            return stored.codes, stored.scales[None], *more

        def load(checkpoint: Checkpoint, names: list[str]) -> Any:
            reader = partial(read, checkpoint, names)
            return reader if checkpoint.streaming and too_large else reader(experts)

        self.stack: Any = CustomWeight(matrices, spec.dtype, load)
        self.quantizer = None if static else Quantizer(inputs, spec)
        self.static_codes: Any = expert_static_codes(inputs, spec.dtype) if static else None
        self.kernel = expert_down(outputs, inputs, spec.dtype, spec.int8)
        self.bias: Any = expert_bias(outputs) if static else None

    def forward(self, x: Tensor, extents: Tensor, out: Tensor, tile_rows: int) -> None:
        blank, inputs = self.launch.blank, self.quantizer(x) if self.quantizer else None
        for some, stack in self._stacks(extents):
            own = torch.split(extents[:, some.start : some.stop], 1)
            if inputs:
                self.kernel(*inputs, *stack, *own, out, tile_rows=tile_rows)
                continue
            codes, scales, biases, *ranges = stack
            rounded = blank(x.shape, torch.int8), blank([len(x), 1], torch.float32)
            product = blank(out.shape, torch.float32)
            self.static_codes(x, *ranges, *own, *rounded)
            self.kernel(*rounded, codes, scales, *own, product, tile_rows=tile_rows)
            self.bias(product, biases, *own, out)

    def _stacks(self, extents: Tensor) -> Iterator[tuple[range, Sequence[Tensor]]]:
        """All at once; or, when streaming, the experts that are reached, one by one."""
        if not callable(self.stack):
            yield self.experts, self.stack
            return
        for expert in filter(extents[1].tolist().__getitem__, self.experts):
            one = range(expert, expert + 1)
            yield one, [*map(self.launch.place, self.stack(one))]


class _Projection(Module):
    """One projection of this rank's experts. The rows of other ranks' experts are zeros."""

    names_kernels = True
    _stored_name = ""

    def __init__(
        self,
        matrices: Sequence[tuple[str, Stored, Rounding]],
        banks: Sequence[range],
        spec: Spec,
        too_large: bool,
    ) -> None:
        self.outputs, self.runs = matrices[0][1].shape[0], []
        for bank in banks:
            for rounding, alike in groupby(bank, lambda expert: matrices[expert][2]):
                numbers = list(alike)
                experts = range(numbers[0], numbers[-1] + 1)
                own = {matrices[n][0]: matrices[n][1] for n in experts}
                self.runs.append(f"from_{experts.start}")
                setattr(self, self.runs[-1], _Run(own, experts, rounding, spec, too_large))

    def forward(self, x: Tensor, extents: Tensor, tile_rows: int) -> Tensor:
        out = self.launch.blank([len(x), self.outputs], torch.float32).zero_()
        for run in self.runs:
            getattr(self, run)(x, extents, out, tile_rows)
        return out


class TypedExperts(Module):
    """Rows that are sorted by expert, and each expert's extent -> their outputs in FP32.

    `matrices` has each expert's gate, up and down in turn: its name, its layout and its rounding.
    """

    _stored_name = ""

    def __init__(
        self,
        matrices: Sequence[tuple[str, Stored, Rounding]],
        banks: Sequence[range],
        spec: Spec,
        *,
        limit: float | None,
        too_large: bool,
    ) -> None:
        self._all = {name: stored for name, stored, _ in matrices}
        self.expert_gate, self.expert_up, self.expert_down = (
            _Projection(matrices[part::3], banks, spec, too_large) for part in range(3)
        )
        self.expert_gating = gated_product(self.expert_gate.outputs, spec.dtype, limit)

    def layout(self, prefix: str = "") -> dict[str, Stored]:
        """The other ranks' experts too."""
        return {joined(prefix, name): stored for name, stored in self._all.items()}

    def forward(self, x: Tensor, extents: Tensor, tile_rows: int) -> Any:
        both = (side(x, extents, tile_rows) for side in (self.expert_gate, self.expert_up))
        return self.expert_down(self.expert_gating(*both), extents, tile_rows)
