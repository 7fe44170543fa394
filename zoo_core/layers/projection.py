"""The weights of one matmul: stored matrices and biases, as a rank's `Matrix`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from zoo_core.layers.declarations import joined
from zoo_core.layers.quant_methods import Matrix, MatrixWeight, QuantMethod
from zoo_core.plugin import Checkpoint, Spec, Stored


@dataclass(frozen=True)
class Projection:
    """Stored matrices, by their names in the module, that share a method and make one matmul."""

    method: QuantMethod
    matrices: Mapping[str, Stored]
    biased: Sequence[str]
    """The matrices that have a bias beside them."""
    arrange: Callable[..., Tensor]
    """Maps the matrices, or their scales or biases as columns, to this rank's rows."""
    transposed: bool = False
    sharded_inputs: bool = False

    @property
    def has_bias(self) -> bool:
        """A static scheme needs one to undo its inputs' offset."""
        return bool(self.biased) or self.method.activation_scheme == "static"

    def weight(self, spec: Spec) -> Matrix:
        """The declaration, which is the loaded `Matrix` in `forward`."""
        # ModelSlim folds a static projection's bias into another tensor, and may not keep it.
        bias = Stored(shape=(), std=0.3, optional=self.method.activation_scheme == "static")
        biases = {
            bias_name(name): replace(bias, shape=(self.matrices[name].shape[self.transposed],))
            for name in self.biased
        }
        shards = spec.ranks.count if self.sharded_inputs and self.method.int8 else 1
        matrices = (replace(matrix, input_shards=shards) for matrix in self.matrices.values())
        layouts = map(self.method.layout, self.matrices, matrices)
        stored = {name: tensor for layout in (*layouts, biases) for name, tensor in layout.items()}
        return cast(Matrix, MatrixWeight(stored, partial(self._load, spec)))

    def _load(self, spec: Spec, checkpoint: Checkpoint, prefix: str) -> Matrix:
        def arranged(rows: Sequence[Tensor | None]) -> Tensor | None:
            columns = [row.T for row in rows if row is not None]
            return self.arrange(*columns).T if columns else None

        parts = [self._read(spec, checkpoint, prefix, name) for name in self.matrices]
        values, scales, biases, *_ = zip(*parts, strict=True)
        own = self.arrange(*values), arranged(scales), arranged(biases)
        # Whole rows are quantised, so that the codes do not depend on the number of ranks.
        matrix = self.method.process(Matrix(*own, *parts[0][3:]))
        if not self.sharded_inputs:
            return matrix
        bias = None if matrix.bias is None else spec.ranks.on_first(matrix.bias)
        by_input = matrix._replace(scales=None, bias=None).map(lambda t: spec.ranks.shard(t, 1))
        return by_input._replace(scales=matrix.scales, bias=bias)

    def _read(self, spec: Spec, checkpoint: Checkpoint, prefix: str, name: str) -> Matrix:
        matrix = self.method.read(checkpoint, [joined(prefix, name)], self.method.read_dtype(spec))
        values, bias = matrix.values.T if self.transposed else matrix.values, matrix.bias
        if bias is None and name in self.biased:
            bias = checkpoint.read(joined(prefix, bias_name(name)), torch.float32)[None]
        elif bias is None and self.has_bias:
            bias = values.new_zeros(1, len(values), dtype=torch.float32)
        return matrix._replace(values=values, bias=bias if self.has_bias else None)


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"
