"""Projections that follow the spec: in W8A8 if it asks, and sharded across its ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.layers.module import Module, joined, weight
from zoo_core.ops import int8
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import linear
from zoo_core.plugin import Spec, Storage, Stored, matrix

_BIAS_STD = 0.3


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


def _stacked(*matrices: Tensor) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


class Linear(Module):
    """x [tokens, inputs] @ weight.T -> [tokens, outputs] in FP32, whole on every rank.

    | Option | Means |
    |---|---|
    | `bias` | The checkpoint has a bias too. |
    | `residual` | `forward` takes a second tensor, and adds it. |
    | `activation` | It follows the product, and the result is in the spec's dtype. |
    | `w8a8=False` | It is never quantised, as for a router. |
    | `transposed` | The weight is stored as [inputs, outputs]. |
    | `stored` | Several matrices are fused: their names in the parent module, and their rows. |
    | `prepare` | Maps the stored matrices, or biases as columns, to one. It stacks by default. |
    | `storage` | How synthetic weights store it under an FP8 config: "fp8", if `w8a8`. |
    """

    names_kernels = True
    _sharded_inputs = False

    def __init__(
        self,
        inputs: int,
        outputs: int,
        spec: Spec,
        *,
        bias: bool = False,
        residual: bool = False,
        activation: Activation | None = None,
        w8a8: bool = True,
        transposed: bool = False,
        stored: Mapping[str, int] | None = None,
        prepare: Callable[..., Tensor] = _stacked,
        storage: Storage | None = None,
    ) -> None:
        self.spec = spec = spec if w8a8 else replace(spec, int8=False)
        self.adds_residual = residual
        if stored:
            self._stored_name = ""
        matrices, biases = {}, {}
        for name, rows in (stored or {"": outputs}).items():
            tensor = matrix(rows, inputs, storage or ("fp8" if w8a8 else "float"))
            shape = (inputs, rows) if transposed else (rows, inputs)
            matrices[joined(name, "weight")] = replace(tensor, shape=shape)
            biases[joined(name, "bias")] = Stored(shape=(rows,), std=_BIAS_STD)

        def load_weight(*parts: Tensor) -> tuple[Tensor, ...]:
            rows = self._own_rows(prepare(*(part.T if transposed else part for part in parts)))
            # Whole rows are quantised, so that the codes do not depend on the number of ranks.
            values, *scales = operand(rows, spec)
            return spec.ranks.shard(values, 1) if self._sharded_inputs else values, *scales

        def load_bias(*parts: Tensor) -> Tensor:
            row = self._own_rows(prepare(*(part[:, None] for part in parts))).T
            return spec.ranks.on_first(row) if self._sharded_inputs else row

        self.weight = weight(matrices, spec.projection_dtype, load_weight)
        self.bias = weight(biases, prepare=load_bias) if bias else None
        sizes = self._own_sizes(inputs, outputs)
        self.quantizer = Quantizer(sizes[0], spec, self._sharded_inputs)
        self.kernel = linear(
            *sizes, spec.dtype, int8=spec.int8, bias=bias, residual=residual, activation=activation
        )

    def _own_sizes(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs, outputs

    def _own_rows(self, whole: Tensor) -> Tensor:
        return whole

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if self.adds_residual != (residual is not None):
            raise ZooError(
                f"a {type(self).__name__} with residual={self.adds_residual} "
                f"was called with{'out' if self.adds_residual else ''} a residual"
            )
        return self.kernel(*self.quantizer(x), *self.weight, self.bias, residual)


class ColumnParallelLinear(Linear):
    """A `Linear` of whose outputs each rank makes a shard.

    `sections` cuts the outputs into runs that are each sharded alone, as a fused QKV needs. Each
    is a size, and a number of heads or None. Ranks that outnumber the heads keep copies of one.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        spec: Spec,
        *,
        sections: Sequence[tuple[int, int | None]] = (),
        **options: Any,
    ) -> None:
        self.sections = sections or [(outputs, None)]
        super().__init__(inputs, outputs, spec, **options)

    def _own_sizes(self, inputs: int, outputs: int) -> tuple[int, int]:
        ranks = self.spec.ranks
        return inputs, sum(
            size // heads * ranks.part_or_copy(heads, "a projection's heads")
            if heads
            else ranks.part(size, "a projection's outputs")
            for size, heads in self.sections
        )

    def _own_rows(self, whole: Tensor) -> Tensor:
        if self.spec.ranks.count == 1:
            return whole
        sizes, heads = zip(*self.sections, strict=True)
        runs = zip(torch.split(whole, list(sizes)), heads, strict=True)
        return _stacked(*(self.spec.ranks.shard(run, parts=most) for run, most in runs))


class RowParallelLinear(Linear):
    """A `Linear` of whose inputs each rank has a shard. It sums the ranks' results.

    With `reduce=False` it returns this rank's part, for a later sum to take in.
    """

    _sharded_inputs = True

    def __init__(
        self, inputs: int, outputs: int, spec: Spec, *, reduce: bool = True, **options: Any
    ) -> None:
        if options.get("activation"):
            raise ZooError("a RowParallelLinear takes no activation: a rank has only part of a sum")
        self.reduce = reduce
        super().__init__(inputs, outputs, spec, **options)

    def _own_sizes(self, inputs: int, outputs: int) -> tuple[int, int]:
        return self.spec.ranks.part(inputs, "a projection's inputs"), outputs

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        ranks = self.spec.ranks
        part = super().forward(x, None if residual is None else ranks.on_first(residual))
        return ranks.sum(part) if self.reduce else part
