"""Projections that follow the spec: in W8A8 if it asks, and sharded across its ranks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.layers.declarations import joined
from zoo_core.layers.module import InlineModule, Module
from zoo_core.layers.projection import Projection
from zoo_core.layers.quant_methods import QuantMethod, default_method, stored_method
from zoo_core.ops.activations import Activation
from zoo_core.ops.linear import linear
from zoo_core.ops.stored_int8 import concat
from zoo_core.plugin import QuantConfig, Spec, Storage, matrix


def _stacked(*matrices: Tensor) -> Tensor:
    return matrices[0] if len(matrices) == 1 else torch.cat(matrices)


def _rows_of(numbers: Tensor, whole: Tensor) -> Tensor:
    return whole.index_select(0, numbers.to(whole.device))


class _Matmul(InlineModule):
    def __init__(
        self, projection: Projection, inputs: int, outputs: int, spec: Spec, **options: Any
    ) -> None:
        method, bias, self.outputs = projection.method, projection.has_bias, outputs
        self.weight = projection.weight(spec)
        self.quantizer = method.quantizer(inputs, spec, projection.sharded_inputs)
        self.kernel = linear(inputs, outputs, spec.dtype, int8=method.int8, bias=bias, **options)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        w = self.weight
        return self.kernel(*self.quantizer(x, w), w.values, w.scales, w.bias, residual)


class _Concat(InlineModule):
    """The outputs of two matmuls of one input, side by side."""

    def __init__(self, left: "_Matmul | _Concat", right: _Matmul, dtype: torch.dtype) -> None:
        self.left, self.right = left, right
        self.outputs: int = left.outputs + right.outputs
        self.join = concat(left.outputs, right.outputs, dtype)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.join(self.left(x), self.right(x))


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
    | `quant_method` | A `QuantMethod` of your own, in place of the one that the spec asks for. |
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
        quant_method: QuantMethod | None = None,
    ) -> None:
        self.spec, self.adds_residual, self._activation = spec, residual, activation
        self._prepare, self._sizes = prepare, self._own_sizes(inputs, outputs)
        if stored:
            self._stored_name = ""
        matrices = {}
        for name, rows in (stored or {"": outputs}).items():
            tensor = matrix(rows, inputs, storage or ("fp8" if w8a8 else "float"))
            shape = (inputs, rows) if transposed else (rows, inputs)
            matrices[joined(name, "weight")] = replace(tensor, shape=shape)
        method = quant_method or (default_method(spec) if w8a8 else QuantMethod())
        biased = [*matrices] if bias else []
        self._projection = Projection(
            method, matrices, biased, self._arrange, transposed, self._sharded_inputs
        )
        self.matmul: _Matmul | _Concat = self._matmul(self._projection, self._sizes[1])

    def _arrange(self, *parts: Tensor) -> Tensor:
        return self._own_rows(self._prepare(*parts))

    def _matmul(self, projection: Projection, outputs: int) -> _Matmul:
        options = {"residual": self.adds_residual, "activation": self._activation}
        return _Matmul(projection, self._sizes[0], outputs, self.spec, **options)

    def with_quant_config(self, config: QuantConfig, prefix: str) -> Self:
        own = super().with_quant_config(config, prefix)
        first, *others = (self._matmul(*run) for run in self._runs(config, prefix))
        own.matmul, dtype = first, self.spec.dtype if self._activation else torch.float32
        for other in others:
            own.matmul = _Concat(own.matmul, other, dtype)
        return own

    def _runs(self, config: QuantConfig, prefix: str) -> list[tuple[Projection, int]]:
        """This rank's outputs, in as few runs as can each be one matmul, with their numbers."""
        whole, names = self._projection, [*self._projection.matrices]
        methods = [stored_method(config, joined(prefix, name)) for name in names]
        biased = [n for n in names if whole.biased or config.has_bias(joined(prefix, n))]
        together = [(replace(whole, method=methods[0], biased=biased), self._sizes[1])]
        if not any(method.int8 for method in methods):
            return together
        # Give `prepare` the rows' numbers, to see which row it puts where.
        heights = [stored.shape[whole.transposed] for stored in whole.matrices.values()]
        order = self._arrange(*torch.split(torch.arange(sum(heights))[:, None], heights))
        quantized = f"{joined(prefix, names[0])} is stored as integers"
        if order.dtype != torch.int64 or order.shape[1] != 1:
            raise ZooError(f"{quantized}, so prepare may only move rows")
        runs = together
        if any(method.activation_scheme != "dynamic" for method in methods):
            owners = torch.repeat_interleave(torch.tensor(heights))[order[:, 0]]
            numbers, counts = torch.unique_consecutive(owners, return_counts=True)
            rows, runs = torch.split(order[:, 0], counts.tolist()), []
            for n, own in zip(numbers.tolist(), rows, strict=True):
                alone = replace(
                    whole,
                    method=methods[n],
                    matrices={names[n]: whole.matrices[names[n]]},
                    biased=[name for name in biased if name == names[n]],
                    arrange=partial(_rows_of, own - sum(heights[:n])),
                )
                runs.append((alone, len(own)))
        if whole.transposed or (self.adds_residual and len(runs) > 1):
            raise ZooError(f"{quantized}, and this layer cannot take that")
        return runs

    def _own_sizes(self, inputs: int, outputs: int) -> tuple[int, int]:
        return inputs, outputs

    def _own_rows(self, whole: Tensor) -> Tensor:
        return whole

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.adds_residual != (residual is not None):
            raise ZooError(
                f"a {type(self).__name__} with residual={self.adds_residual} "
                f"was called with{'out' if self.adds_residual else ''} a residual"
            )
        return self.matmul(x, residual)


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

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        ranks = self.spec.ranks
        part = super().forward(x, None if residual is None else ranks.on_first(residual))
        return ranks.all_reduce(part) if self.reduce else part
