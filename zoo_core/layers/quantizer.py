"""The two operands of a matmul, which W8A8 rounds to INT8."""

from typing import Any

from torch import Tensor

from zoo_core.layers.module import Module
from zoo_core.ops import int8
from zoo_core.plugin import Spec


def operand(values: Tensor, spec: Spec) -> tuple[Tensor, ...]:
    """What a matmul takes for a matrix: itself or, in W8A8, its codes and their scales."""
    return int8.quantized_weights(values) if spec.int8 else (values,)


class Quantizer(Module):
    """What a matmul takes for its activations: themselves or, in W8A8, codes and scales."""

    def __init__(self, width: int, spec: Spec, sharded: bool = False) -> None:
        """If `sharded`, each rank holds `width` columns of a wider row."""
        self.ranks, split = spec.ranks, spec.int8 and sharded and spec.ranks.count > 1
        self.quantize = int8.quantize_rows(width, spec.dtype) if spec.int8 and not split else None
        self.scales = int8.row_scales(width, spec.dtype) if split else None
        self.codes = int8.row_codes(width, spec.dtype) if split else None

    def forward(self, x: Tensor) -> Any:
        if self.scales is None or self.codes is None:
            return self.quantize(x) if self.quantize else (x,)
        scales = self.ranks.max(self.scales(x))  # so the result is that of a single rank
        return self.codes(x, scales), scales
