"""The MLPs of a rank's experts, on rows that are sorted by expert.

`extents` [2, experts] holds each expert's first row and its number of rows.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from zoo_core.layers.expert_storage import ExpertMatrices
from zoo_core.layers.module import InlineModule, ModuleList
from zoo_core.layers.quant_methods import Matrix, QuantMethod
from zoo_core.ops.activations import Activation, GatedActivation
from zoo_core.ops.expert_matmuls import expert_swiglu, grouped_matmul
from zoo_core.ops.stored_int8 import expert_bias, expert_static_quant, silu_and_mul
from zoo_core.plugin import Kernel, Spec, Stored


class Gating(NamedTuple):
    """What joins an expert's gate and up projections."""

    limit: float | None = None
    activation: Activation | GatedActivation = "silu"


def _starts_and_counts(extents: Tensor, experts: range) -> Sequence[Tensor]:
    return torch.split(extents[:, experts.start : experts.stop], 1)


class _Stacks(InlineModule):
    """The stacked weights of the experts that have one method: a `Matrix` for each part."""

    def __init__(self, method: QuantMethod, parts: Sequence[ExpertMatrices], spec: Spec) -> None:
        self.runs = [run for run in parts[0].runs() if parts[0].methods[run.start] == method]
        self.stacks = ModuleList(ModuleList(p.weight(r, spec) for p in parts) for r in self.runs)

    def forward(self, extents: Tensor) -> Iterator[tuple[list[Matrix], Sequence[Tensor]]]:
        """Each run's stacks and extents; or, when streaming, those of each expert with rows."""
        for run, stacks in zip(self.runs, self.stacks, strict=True):
            if not (readers := [stack for stack in stacks if not isinstance(stack, Matrix)]):
                yield cast(list[Matrix], [*stacks]), _starts_and_counts(extents, run)
                continue
            counts = extents[1].tolist()
            for one in (range(n, n + 1) for n in run if counts[n]):
                loaded = [read(one).map(self.launch.place) for read in readers]
                yield loaded, _starts_and_counts(extents, one)


class _Matmul(InlineModule):
    """`kernel` for the experts that have one method. It writes their rows of `out`."""

    def __init__(
        self, method: QuantMethod, parts: Sequence[ExpertMatrices], kernel: Kernel, spec: Spec
    ) -> None:
        self.stacks = _Stacks(method, parts, spec)
        self.quantizer, self.kernel = method.quantizer(parts[0].stored.shape[1], spec), kernel

    def forward(self, x: Tensor, extents: Tensor, out: Tensor, tile_rows: int) -> None:
        inputs = self.quantizer(x)
        for stacks, own in self.stacks(extents):
            operands = [
                tensor for stack in stacks for tensor in (stack.values, stack.scales, stack.bias)
            ]
            self.kernel(*inputs, *operands, *own, out, tile_rows=tile_rows)


class _StaticMatmul(InlineModule):
    """As `_Matmul`, where each expert has its own scale and offset for its inputs."""

    def __init__(
        self, method: QuantMethod, parts: Sequence[ExpertMatrices], kernel: Kernel, spec: Spec
    ) -> None:
        outputs, inputs = parts[0].stored.shape
        self.stacks = _Stacks(method, parts, spec)
        self.static_codes = expert_static_quant(inputs, spec.dtype)
        self.kernel, self.bias = kernel, expert_bias(outputs)

    def forward(self, x: Tensor, extents: Tensor, out: Tensor, tile_rows: int) -> None:
        blank = self.launch.blank
        for (stack,), own in self.stacks(extents):
            assert stack.bias is not None
            inputs = blank(x.shape, torch.int8), blank([len(x), 1], torch.float32)
            product = blank(out.shape, torch.float32)
            self.static_codes(x, stack.input_scales, stack.input_offsets, *own, *inputs)
            self.kernel(*inputs, stack.values, stack.scales, *own, product, tile_rows=tile_rows)
            self.bias(product, stack.bias.view(-1, out.shape[1]), *own, out)


class _Projection(InlineModule):
    """One projection of this rank's experts, in FP32; or a gate and an up, with their SwiGLU.

    If `zeroed`, the rows of the other ranks' experts are zeros.
    """

    names_kernels = True

    def __init__(
        self,
        parts: Sequence[ExpertMatrices],
        spec: Spec,
        zeroed: bool,
        gating: Gating | None = None,
    ) -> None:
        (self.outputs, inputs), self.zeroed = parts[0].stored.shape, zeroed
        self.dtype = spec.dtype if gating else torch.float32

        def matmul(method: QuantMethod) -> _Matmul | _StaticMatmul:
            static = method.activation_scheme == "static"
            bias = parts[0].bias and not static  # which adds its own afterwards
            if gating:
                sizes = inputs, self.outputs, spec.dtype, gating.limit, method.int8
                kernel = expert_swiglu(*sizes, bias=bias, activation=gating.activation)
            else:
                kernel = grouped_matmul(self.outputs, inputs, spec.dtype, method.int8, bias=bias)
            return (_StaticMatmul if static else _Matmul)(method, parts, kernel, spec)

        methods = dict.fromkeys(parts[0].methods[run.start] for run in parts[0].runs())
        self.matmuls = ModuleList(map(matmul, methods))

    def forward(self, x: Tensor, extents: Tensor, tile_rows: int) -> Tensor:
        out = self.launch.blank([len(x), self.outputs], self.dtype)
        if self.zeroed:
            out.zero_()
        for matmul in self.matmuls:
            matmul(x, extents, out, tile_rows)
        return out


class GroupedMLP(InlineModule):
    """Rows and their extents -> each row's output from its expert, in FP32.

    The gate and the up are one kernel if all the matrices have one method, and it is not static.
    """

    def __init__(self, parts: Sequence[ExpertMatrices], spec: Spec, gating: Gating) -> None:
        self._parts, (gate, up, down) = parts, parts
        first, *others = {method for part in parts for method in part.methods}
        fused = not others and first.activation_scheme != "static"
        self.expert_swiglu: _Projection | _UnfusedSwiGLU
        if fused:  # in INT8 every row is quantised, also those of experts that have not run
            self.expert_swiglu = _Projection([gate, up], spec, first.int8, gating)
        else:
            self.expert_swiglu = _UnfusedSwiGLU(gate, up, spec, gating)
        self.expert_down = _Projection([down], spec, spec.ranks.everyone.count > 1)

    def layout(self, prefix: str = "") -> dict[str, Stored]:
        """The other ranks' experts too."""
        layout: dict[str, Stored] = {}
        for expert in range(len(self._parts[0].names)):
            for part in self._parts:
                layout |= part.layout(prefix, expert)
        return layout

    def forward(self, x: Tensor, extents: Tensor, tile_rows: int) -> Tensor:
        return self.expert_down(self.expert_swiglu(x, extents, tile_rows), extents, tile_rows)


class _UnfusedSwiGLU(InlineModule):
    def __init__(
        self, gate: ExpertMatrices, up: ExpertMatrices, spec: Spec, gating: Gating
    ) -> None:
        self.expert_gate = _Projection([gate], spec, zeroed=True)
        self.expert_up = _Projection([up], spec, zeroed=True)
        self.expert_gating = silu_and_mul(gate.stored.shape[0], spec.dtype, *gating)

    def forward(self, x: Tensor, extents: Tensor, tile_rows: int) -> Tensor:
        gates = self.expert_gate(x, extents, tile_rows)
        return self.expert_gating(gates, self.expert_up(x, extents, tile_rows))
