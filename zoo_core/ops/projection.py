"""A projection that follows the spec: in W8A8 if asked, and split across ranks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import Tensor

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops import int8
from zoo_core.ops.linear import linear, linear_residual
from zoo_core.plugin.config import Spec
from zoo_core.plugin.step import Launcher, Tensors


@dataclass(frozen=True)
class Operands:
    """What a matmul kernel is passed for a matrix: itself or, in W8A8, its codes and scales."""

    name: str
    width: int
    spec: Spec
    split_rows: bool = False
    """Whether each rank holds only `width` columns of every row."""

    def kernels(self) -> dict[str, Kernel]:
        if not self.spec.int8:
            return {}
        return {
            f"{self.name}_scales": int8.row_scales(self.width, self.spec.dtype),
            f"{self.name}_codes": int8.row_codes(self.width, self.spec.dtype),
        }

    def of_activations(self, launch: Launcher, x: Tensor) -> list[Tensor]:
        if not self.spec.int8:
            return [x]
        scales = launch(f"{self.name}_scales", x)
        if self.split_rows:  # so that the result does not depend on the number of ranks
            self.spec.ranks.max(scales)
        return [launch(f"{self.name}_codes", x, scales), scales]

    def loaded(self, name: str, matrix: Tensor) -> Tensors:
        """Weights to keep, from whole rows in `spec.projection_dtype`."""
        scales = {}
        if self.spec.int8:
            matrix, scales[f"{name}_scales"] = int8.quantized_weights(matrix)
        return {name: self.spec.ranks.share(matrix, 1) if self.split_rows else matrix, **scales}

    def of_weights(self, name: str, weights: Tensors) -> list[Tensor]:
        return [weights[name], weights[f"{name}_scales"]] if self.spec.int8 else [weights[name]]


@dataclass(frozen=True)
class Projection:
    """x @ weight.T in FP32. `name` is its kernel's and its weight's; the sizes are the model's."""

    name: str
    inputs: int
    outputs: int
    spec: Spec
    split: Literal["inputs", "outputs"] | None = None
    """What each rank has a share of. Split by inputs, the ranks' results must be summed."""
    residual: bool = False
    """Whether a call takes a tensor to add."""

    def _size(self, side: Literal["inputs", "outputs"]) -> int:
        size = self.inputs if side == "inputs" else self.outputs
        if side != self.split:
            return size
        return self.spec.ranks.part(size, f"the {side} of {self.name}")

    @cached_property
    def _operands(self) -> Operands:
        return Operands(self.name, self._size("inputs"), self.spec, self.split == "inputs")

    def weights(self, matrix: Tensor) -> Tensors:
        """From the whole matrix [outputs, inputs], read in `spec.projection_dtype`."""
        own = self.spec.ranks.share(matrix) if self.split == "outputs" else matrix
        return self._operands.loaded(self.name, own)

    def kernels(self) -> dict[str, Kernel]:
        sizes = self._size("inputs"), self._size("outputs")
        if self.spec.int8:
            kernel = (int8.int8_linear_residual if self.residual else int8.int8_linear)(*sizes)
        else:
            kernel = (linear_residual if self.residual else linear)(*sizes, self.spec.dtype)
        return {**self._operands.kernels(), self.name: kernel}

    def __call__(self, launch: Launcher, x: Tensor, weights: Tensors, *residual: Tensor) -> Tensor:
        operands = self._operands
        rows, matrix = operands.of_activations(launch, x), operands.of_weights(self.name, weights)
        product: Tensor = launch(self.name, *rows, *matrix, *residual)
        return product
