"""The matmuls of a `Linear`, each in the type that an INT8 checkpoint stores its matrix in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zoo_core.layers.module import CustomWeight, Module
from zoo_core.layers.quantizer import Quantizer
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import linear
from zoo_core.ops.stored_int8 import side_by_side, static_codes
from zoo_core.plugin import Checkpoint, Spec, Stored
from zoo_core.plugin.quantization import Rounding


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Some outputs of a projection: the rows `order` of the `matrices`, one below another."""

    matrices: Mapping[str, Stored]
    biases: Mapping[str, Stored]
    order: Tensor
    rounding: Rounding


class TypedMatmul(Module):
    """x -> the outputs that `rows` make. If `sharded`, each rank has `inputs` of their columns."""

    _stored_name = ""

    def __init__(
        self,
        rows: Rows,
        inputs: int,
        spec: Spec,
        *,
        sharded: bool,
        residual: bool,
        activation: Activation | None,
    ) -> None:
        spec, static = replace(spec, int8=bool(rows.rounding)), rows.rounding == "static"
        self.outputs, biased = len(rows.order), static or bool(rows.biases)

        def own(stacked: Tensor) -> Tensor:
            return stacked.index_select(0, rows.order.to(stacked.device))

        def load(checkpoint: Checkpoint, names: list[str]) -> tuple[Tensor, ...]:
            names = names[: len(rows.matrices)]
            ranges, scales = [], []
            if rows.rounding:
                stored = checkpoint.codes(names)
                values, bias, scales = stored.codes, stored.bias, [own(stored.scales)[None]]
                ranges = [*stored.input_ranges(inputs)] if static else []
            else:
                values = checkpoint.stack(names, spec.dtype)
                bias = _biases(checkpoint, names, rows, values)
            values, bias = own(values), own(bias)[None]
            if sharded:
                values, bias = spec.ranks.shard(values, 1), spec.ranks.on_first(bias)
            return *ranges, values, *scales, *[bias] * biased

        self.weight: Any = CustomWeight({**rows.matrices, **rows.biases}, spec.dtype, load)
        self.quantizer = None if static else Quantizer(inputs, spec, sharded)
        self.static_codes = static_codes(inputs, spec.dtype) if static else None
        options: dict[str, Any] = {"bias": biased, "residual": residual, "activation": activation}
        self.kernel = linear(inputs, self.outputs, spec.dtype, int8=spec.int8, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.quantizer:
            return self.kernel(*self.quantizer(x), *self.weight, residual)
        assert self.static_codes
        scale, offset, *operands = self.weight
        return self.kernel(*self.static_codes(x, scale, offset), *operands, residual)


def _biases(checkpoint: Checkpoint, names: list[str], rows: Rows, like: Tensor) -> Tensor:
    """Zeros for a matrix that has none."""
    return torch.cat(
        [
            checkpoint.read(bias_name(name), torch.float32)
            if bias_name(leaf) in rows.biases
            else like.new_zeros(stored.shape[0], dtype=torch.float32)
            for name, (leaf, stored) in zip(names, rows.matrices.items(), strict=True)
        ]
    )


class SideBySide(Module):
    """The outputs of two matmuls of one input, joined."""

    _stored_name = ""

    def __init__(self, left: "TypedMatmul | SideBySide", right: TypedMatmul, dtype: Any) -> None:
        self.left, self.right = left, right
        self.outputs: int = left.outputs + right.outputs
        self.join = side_by_side(left.outputs, right.outputs, dtype)

    def forward(self, x: Tensor, residual: None = None) -> Any:
        return self.join(self.left(x), self.right(x))
