"""Projections that follow the spec: in W8A8 if it asks, and sharded across its ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, Self

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.layers.module import Module, joined, weight
from zoo_core.layers.quantizer import Quantizer, operand
from zoo_core.layers.typed_linear import Rows, SideBySide, TypedMatmul, bias_name
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import linear
from zoo_core.plugin import Spec, Storage, Stored, matrix
from zoo_core.plugin.quantization import StoredTypes

_BIAS_STD = 0.3


def _stacked(*matrices: Tensor) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


class Linear(Module):
    """x [tokens, inputs] @ weight.T -> [tokens, outputs] in FP32, whole on every rank.

    | Option | Means |
    |---|---|
    | `bias` | The checkpoint has a bias too. |
    | `residual` | `forward` takes a second tensor, and adds it. |
    | `activation` | It follows the product, and the result is in the spec's dtype. |
    | `w8a8=False` | It is not quantised on load, as for a router. |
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
        self.spec = spec if w8a8 else replace(spec, int8=False)
        self.adds_residual, self._activation = residual, activation
        self._prepare, self._transposed = prepare, transposed
        if stored:
            self._stored_name = ""
        self._matrices, self._biases, self._has_bias = {}, {}, bias
        for name, rows in (stored or {"": outputs}).items():
            tensor = matrix(rows, inputs, storage or ("fp8" if w8a8 else "float"))
            shape = (inputs, rows) if transposed else (rows, inputs)
            self._matrices[joined(name, "weight")] = replace(tensor, shape=shape)
            self._biases[joined(name, "bias")] = Stored(shape=(rows,), std=_BIAS_STD)
        self._sizes = self._own_sizes(inputs, outputs)
        self.matmuls: Module | None = None
        self._declare(self.spec)

    def _declare(self, spec: Spec) -> None:
        def load_weight(*parts: Tensor) -> tuple[Tensor, ...]:
            whole = self._prepare(*(part.T if self._transposed else part for part in parts))
            # Whole rows are quantised, so that the codes do not depend on the number of ranks.
            values, *scales = operand(self._own_rows(whole), spec)
            return spec.ranks.shard(values, 1) if self._sharded_inputs else values, *scales

        def load_bias(*parts: Tensor) -> Tensor:
            row = self._own_rows(self._prepare(*(part[:, None] for part in parts))).T
            return spec.ranks.on_first(row) if self._sharded_inputs else row

        self.weight = weight(self._matrices, spec.projection_dtype, load_weight)
        self.bias = weight(self._biases, prepare=load_bias) if self._has_bias else None
        self.quantizer: Any = Quantizer(self._sizes[0], spec, self._sharded_inputs)
        options: dict[str, Any] = {"residual": self.adds_residual, "activation": self._activation}
        self.kernel = linear(
            *self._sizes, spec.dtype, int8=spec.int8, bias=self._has_bias, **options
        )

    def typed(self, types: StoredTypes, prefix: str) -> Self:
        own, names = super().typed(types, prefix), [joined(prefix, n) for n in self._matrices]
        gains_a_bias = not self._has_bias and any(map(types.has_bias, names))
        if not (gains_a_bias or any(map(types.scheme, names))):
            own._declare(replace(self.spec, int8=False))
            return own
        runs = self._runs(types, prefix)
        if self._transposed or (self.adds_residual and len(runs) > 1):
            raise ZooError(f"{names[0]} is stored as integers, and this layer cannot take that")
        options: dict[str, Any] = {"residual": self.adds_residual, "activation": self._activation}
        matmuls: list[Any] = [
            TypedMatmul(rows, self._sizes[0], self.spec, sharded=self._sharded_inputs, **options)
            for rows in runs
        ]
        dtype = self.spec.dtype if self._activation else torch.float32
        own.matmuls = reduce(lambda left, right: SideBySide(left, right, dtype), matmuls)
        own.weight = own.bias = own.quantizer = own.kernel = None
        return own

    def _runs(self, types: StoredTypes, prefix: str) -> list[Rows]:
        """This rank's outputs, in as few runs as can each be one matmul."""

        def rows(names: list[str], order: Tensor) -> Rows:
            rounding = types.rounding(joined(prefix, names[0]))
            biased = [n for n in names if self._has_bias or types.has_bias(joined(prefix, n))]
            # ModelSlim folds a static projection's bias into another tensor, and may not keep it.
            folded = rounding == "static"
            biases = {n: replace(self._biases[n], optional=folded) for n in map(bias_name, biased)}
            matrices = {name: self._matrices[name] for name in names}
            return Rows(matrices=matrices, biases=biases, order=order, rounding=rounding)

        names, heights = list(self._matrices), [bias.shape[0] for bias in self._biases.values()]
        # Give `prepare` the rows' numbers, to see which row it puts where.
        numbered = torch.split(torch.arange(sum(heights))[:, None], heights)
        order = self._own_rows(self._prepare(*numbered))
        if order.dtype != torch.int64 or order.shape[1] != 1:
            raise ZooError(
                f"{joined(prefix, names[0])} is quantised, so prepare may only move rows"
            )
        roundings = {types.rounding(joined(prefix, name)) for name in names}
        if roundings in ({None}, {"dynamic"}):  # but each static one has its own input scale
            return [rows(names, order[:, 0])]
        owners = torch.repeat_interleave(torch.tensor(heights))[order[:, 0]]
        numbers, counts = torch.unique_consecutive(owners, return_counts=True)
        runs = zip(numbers.tolist(), torch.split(order[:, 0], counts.tolist()), strict=True)
        return [rows([names[n]], run - sum(heights[:n])) for n, run in runs]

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
        if self.matmuls:
            return self.matmuls(x, residual)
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
