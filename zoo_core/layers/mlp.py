"""The gated MLP."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from torch import Tensor

from zoo_core.layers.declarations import joined
from zoo_core.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from zoo_core.layers.module import InlineModule, Module
from zoo_core.layers.projection import Projection
from zoo_core.layers.quant_methods import QuantMethod, default_method, stored_method
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import swiglu
from zoo_core.ops.stored_int8 import silu_and_mul
from zoo_core.plugin import Kernel, QuantConfig, Spec, Storage, matrix

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class _FusedSwiGLU(InlineModule):
    def __init__(
        self, gate: Projection, up: Projection, width: int, spec: Spec, kernel: Kernel
    ) -> None:
        self.gate, self.up = gate.weight(spec), up.weight(spec)
        self.quantizer, self.kernel = gate.method.quantizer(width, spec), kernel

    def forward(self, x: Tensor) -> Tensor:
        operands = [t for w in (self.gate, self.up) for t in (w.values, w.scales, w.bias)]
        return self.kernel(*self.quantizer(x), *operands)


class _UnfusedSwiGLU(InlineModule):
    def __init__(self, gate: Linear, up: Linear, kernel: Kernel) -> None:
        self.gate, self.up, self.kernel = gate, up, kernel

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(self.gate(x), self.up(x))


class SwiGLU(InlineModule):
    """activation(gate(x)) * up(x), in the spec's dtype. Each rank makes a shard of the outputs.

    `names` are those of the two projections in the parent module. `limit` clamps the gate from
    above, and the up projection on both sides. With `bias`, each projection has one.
    `storage` and `quant_method` are as for `Linear`.
    """

    names_kernels = True

    def __init__(
        self,
        width: int,
        inner: int,
        spec: Spec,
        *,
        activation: Activation = "silu",
        limit: float | None = None,
        names: Sequence[str] = MLP_NAMES[:2],
        storage: Storage = "fp8",
        bias: bool = False,
        quant_method: QuantMethod | None = None,
    ) -> None:
        self._sizes = width, spec.ranks.part(inner, "the MLP's intermediate size")
        self._spec, self._names, self._shape, self._storage = spec, names, (inner, width), storage
        self._limit, self._activation, self._has_bias = limit, activation, bias
        method = quant_method or default_method(spec)
        fuses = not bias and method.activation_scheme != "static"
        self.both = self._fused(method, bias) if fuses else self._unfused(method)

    def _fused(self, method: QuantMethod, bias: bool) -> _FusedSwiGLU:
        spec, names = self._spec, [f"{name}.weight" for name in self._names]
        stored = matrix(*self._shape, self._storage)
        gate, up = (
            Projection(method, {name: stored}, [name] if bias else [], spec.ranks.shard)
            for name in names
        )
        options: dict[str, Any] = {"int8": method.int8, "activation": self._activation}
        kernel = swiglu(*self._sizes, spec.dtype, self._limit, bias=bias, **options)
        return _FusedSwiGLU(gate, up, self._sizes[0], spec, kernel)

    def _unfused(self, method: QuantMethod) -> _UnfusedSwiGLU:
        (inner, width), storage, spec = self._shape, self._storage, self._spec
        one = ColumnParallelLinear(
            width, inner, spec, bias=self._has_bias, storage=storage, quant_method=method
        )
        gate, up = map(one.stored_as, self._names)
        kernel = silu_and_mul(self._sizes[1], spec.dtype, self._limit, self._activation)
        return _UnfusedSwiGLU(gate, up, kernel)

    def with_quant_config(self, config: QuantConfig, prefix: str) -> Self:
        own, names = copy(self), [joined(prefix, name, "weight") for name in self._names]
        gate, up = ((stored_method(config, n), self._has_bias or config.has_bias(n)) for n in names)
        method, bias = gate
        if gate == up and (method.activation_scheme == "dynamic" or not (method.int8 or bias)):
            own.both = self._fused(method, bias)
        else:
            own.both = self._unfused(method).with_quant_config(config, prefix)
        return own

    def forward(self, x: Tensor) -> Tensor:
        return self.both(x)


class GatedMLP(Module):
    """residual + down(activation(gate(x)) * up(x)).

    `names` are the checkpoint's for the gate, up and down projections. `residual` and `reduce` are
    as for `RowParallelLinear`, and the other options as for `SwiGLU`.
    """

    names_kernels = True

    def __init__(
        self,
        width: int,
        inner: int,
        spec: Spec,
        *,
        residual: bool = True,
        reduce: bool = True,
        names: Sequence[str] = MLP_NAMES,
        storage: Storage = "fp8",
        bias: bool = False,
        quant_method: QuantMethod | None = None,
        **options: Any,
    ) -> None:
        alike: dict[str, Any] = {"storage": storage, "bias": bias, "quant_method": quant_method}
        self.swiglu = SwiGLU(width, inner, spec, names=names[:2], **alike, **options)
        down = RowParallelLinear(inner, width, spec, residual=residual, reduce=reduce, **alike)
        self.down = down.stored_as(names[2])

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.down(self.swiglu(x), residual)
