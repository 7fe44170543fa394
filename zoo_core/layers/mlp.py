"""The gated MLP."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any, Self

from torch import Tensor

from zoo_core.layers.linear import ColumnParallelLinear, RowParallelLinear
from zoo_core.layers.module import CustomWeight, Module, joined, weight
from zoo_core.layers.quantizer import Quantizer, operand
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import swiglu
from zoo_core.ops.stored_int8 import gated_product
from zoo_core.plugin import Checkpoint, Spec, Storage, Stored, matrix
from zoo_core.plugin.quantization import StoredTypes

MLP_NAMES = ("gate_proj", "up_proj", "down_proj")


class SwiGLU(Module):
    """activation(gate(x)) * up(x), in the spec's dtype. Each rank makes a shard of the outputs.

    `names` are those of the two projections in the parent module. `limit` clamps the gate from
    above, and the up projection on both sides. With `bias`, each projection has one.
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
        bias: bool = False,
    ) -> None:
        self._sizes = width, spec.ranks.part(inner, "the MLP's intermediate size")
        self._spec, self._names, self._shape, self._storage = spec, names, (inner, width), storage
        self._gating, self._has_bias = (limit, activation), bias
        if bias:
            self._declare_apart()
        else:
            self._declare(spec)

    def _declare(self, spec: Spec, coded: bool = False, bias: bool = False) -> None:
        """One kernel for both projections. If `coded`, the checkpoint has their codes.

        Only then may they have a `bias`, which comes with the codes.
        """
        shard, (limit, activation) = spec.ranks.shard, self._gating

        def load_codes(checkpoint: Checkpoint, names: list[str]) -> tuple[Tensor, ...]:
            stored = checkpoint.codes(names[:1])
            biases = [shard(stored.bias)[None]] if bias else []
            return shard(stored.codes), shard(stored.scales)[None], *biases

        def tensors(name: str) -> dict[str, Stored]:
            biases = {f"{name}.bias": Stored(shape=self._shape[:1], std=0.3)} if bias else {}
            return {f"{name}.weight": matrix(*self._shape, self._storage), **biases}

        self.gate: Any
        self.up: Any
        self.gate, self.up = (
            CustomWeight(stored, spec.dtype, load_codes)
            if coded
            else weight(stored, spec.projection_dtype, lambda whole: operand(shard(whole), spec))
            for stored in map(tensors, self._names)
        )
        self.quantizer: Any = Quantizer(self._sizes[0], spec)
        self.kernel = swiglu(
            *self._sizes, spec.dtype, limit, int8=spec.int8, bias=bias, activation=activation
        )

    def _declare_apart(self) -> None:
        (inner, width), spec = self._shape, self._spec
        one = ColumnParallelLinear(width, inner, spec, bias=self._has_bias, storage=self._storage)
        self.gate, self.up = map(one.stored_as, self._names)
        self.quantizer = None
        self.kernel = gated_product(self._sizes[1], spec.dtype, *self._gating)

    def typed(self, types: StoredTypes, prefix: str) -> Self:
        own, names = copy(self), [joined(prefix, name, "weight") for name in self._names]
        gate, up = map(types.rounding, names)
        biased, also = (self._has_bias or types.has_bias(name) for name in names)
        if (gate, biased) != (up, also) or gate == "static" or (biased and not gate):
            own._declare_apart()
            return Module.typed(own, types, prefix)
        own._declare(replace(self._spec, int8=bool(gate)), coded=bool(gate), bias=biased)
        return own

    def forward(self, x: Tensor) -> Any:
        if self.quantizer is None:
            return self.kernel(self.gate(x), self.up(x))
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
        bias: bool = False,
        **options: Any,
    ) -> None:
        self.swiglu = SwiGLU(
            width, inner, spec, names=names[:2], storage=storage, bias=bias, **options
        )
        self.down = RowParallelLinear(
            inner, width, spec, residual=residual, reduce=reduce, storage=storage, bias=bias
        ).stored_as(names[2])

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return self.down(self.swiglu(x), residual)
