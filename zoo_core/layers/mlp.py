"""The gated MLP."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from zoo_core.layers.linear import Quantizer, RowParallelLinear, operand
from zoo_core.layers.module import Module, weight
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import swiglu
from zoo_core.plugin import Spec, Storage, matrix

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class SwiGLU(Module):
    """activation(gate(x)) * up(x), in the spec's dtype. Each rank makes a shard of the outputs.

    `names` are those of the two projections in the parent module. `limit` clamps the gate from
    above, and the up projection on both sides.
    """

    names_kernels = True
    _stored_name = ""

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
    ) -> None:
        own = spec.ranks.part(inner, "the MLP's intermediate size")
        self.gate, self.up = (
            weight(
                {f"{name}.weight": matrix(inner, width, storage)},
                spec.projection_dtype,
                lambda whole: operand(spec.ranks.shard(whole), spec),
            )
            for name in names
        )
        self.quantizer = Quantizer(width, spec)
        self.kernel = swiglu(width, own, spec.dtype, limit, int8=spec.int8, activation=activation)

    def forward(self, x: Tensor) -> Any:
        return self.kernel(*self.quantizer(x), *self.gate, *self.up)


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
        **options: Any,
    ) -> None:
        self.swiglu = SwiGLU(width, inner, spec, names=names[:2], storage=storage, **options)
        self.down = RowParallelLinear(
            inner, width, spec, residual=residual, reduce=reduce, storage=storage
        ).stored_as(names[2])

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return self.down(self.swiglu(x), residual)
