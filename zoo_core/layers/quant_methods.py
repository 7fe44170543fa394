"""One class for each quantisation scheme: how a matrix is read, and what its matmul takes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from zoo_core.layers.declarations import Weight
from zoo_core.layers.module import Module
from zoo_core.ops import int8
from zoo_core.ops.stored_int8 import static_quant
from zoo_core.plugin import Checkpoint, QuantConfig, Spec, Stored, Tensors
from zoo_core.plugin.quantization import ActivationScheme


class Matrix(NamedTuple):
    """A projection's loaded weights. Several matrices are held one below another."""

    values: Tensor
    """[outputs, inputs]: floats, or INT8 codes."""
    scales: Tensor | None = None
    """[1, outputs]: what a product of codes is multiplied by."""
    bias: Tensor | None = None
    """[1, outputs], if the format holds it. Otherwise the layer reads any bias that it has."""
    input_scales: Tensor | None = None
    """[matrices, inputs]: a static input's code is round(x / its scale + its offset)."""
    input_offsets: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Matrix":
        return Matrix._make(None if tensor is None else function(tensor) for tensor in self)


class Quantizer(Module):
    """x -> the tensors that stand for it in a matmul. In float, that is x itself."""

    def forward(self, x: Tensor, matrix: Matrix | None = None) -> Sequence[Tensor]:
        return (x,)


class _PerTokenQuantizer(Quantizer):
    def __init__(self, width: int, spec: Spec) -> None:
        self.quantize = int8.quantize_rows(width, spec.dtype)

    def forward(self, x: Tensor, matrix: Matrix | None = None) -> Sequence[Tensor]:
        return tuple(self.quantize(x))


class _ShardedPerTokenQuantizer(Quantizer):
    """A rank scales its own part of a row, as in vLLM. The two kernels' names are released."""

    def __init__(self, width: int, spec: Spec) -> None:
        self.scales = int8.row_scales(width, spec.dtype)
        self.codes = int8.per_token_quant(width, spec.dtype)

    def forward(self, x: Tensor, matrix: Matrix | None = None) -> Sequence[Tensor]:
        scales = self.scales(x)
        return self.codes(x, scales), scales


class _StaticQuantizer(Quantizer):
    def __init__(self, width: int, spec: Spec) -> None:
        self.static_codes = static_quant(width, spec.dtype)  # the kernel's name is released

    def forward(self, x: Tensor, matrix: Matrix | None = None) -> Sequence[Tensor]:
        assert matrix
        return tuple(self.static_codes(x, matrix.input_scales, matrix.input_offsets))


@dataclass(frozen=True)
class QuantMethod:
    """How a layer's matrices are stored, loaded and multiplied. This base runs them in float.

    `Linear`, `SwiGLU`, `GatedMLP` and `RoutedExperts` take one as `quant_method`. For a format
    of your own, override `layout` and `read` in a subclass of this, or of `W8A8OnLoad`.
    """

    activation_scheme: ClassVar[ActivationScheme] = None
    """How the inputs become INT8: "dynamic", "static", or None for a matmul in float."""

    @property
    def int8(self) -> bool:
        return self.activation_scheme is not None

    def layout(self, name: str, matrix: Stored) -> Mapping[str, Stored]:
        """The checkpoint's tensors for the matrix that a float checkpoint stores as `name`."""
        return {name: matrix}

    def read(self, checkpoint: Checkpoint, names: Sequence[str], dtype: torch.dtype) -> Matrix:
        """The matrices with these full names, one below another. Floats are in `dtype`."""
        if len(names) == 1:
            return Matrix(checkpoint.read(names[0], dtype))
        return Matrix(checkpoint.stack(names, dtype))

    def process(self, matrix: Matrix) -> Matrix:
        """What the matmul takes, once the layer has put this rank's rows in order."""
        return matrix

    def quantizer(self, width: int, spec: Spec, sharded: bool = False) -> Quantizer:
        """For inputs of `width` columns. If `sharded`, they are a rank's part of a wider row."""
        if self.activation_scheme == "static":
            return _StaticQuantizer(width, spec)
        if self.activation_scheme == "dynamic":
            split = sharded and spec.ranks.count > 1
            return (_ShardedPerTokenQuantizer if split else _PerTokenQuantizer)(width, spec)
        return Quantizer()

    def read_dtype(self, spec: Spec) -> torch.dtype:
        """A rounding before INT8's would move codes."""
        return torch.float32 if self.int8 else spec.dtype


class W8A8OnLoad(QuantMethod):
    """Float weights become INT8 as they load, and each token's inputs get a scale of their own."""

    activation_scheme = "dynamic"

    def process(self, matrix: Matrix) -> Matrix:
        codes, scales = int8.quantized_weights(matrix.values)
        return matrix._replace(values=codes, scales=scales)


class W8A8Dynamic(QuantMethod):
    """The checkpoint stores INT8 weights, and each token's inputs get a scale of their own."""

    activation_scheme = "dynamic"

    def read(self, checkpoint: Checkpoint, names: Sequence[str], dtype: torch.dtype) -> Matrix:
        stored = checkpoint.codes(names)
        return Matrix(stored.codes, stored.scales[None])


class W8A8Static(QuantMethod):
    """The checkpoint stores INT8 weights, and one scale and offset for each matrix's inputs."""

    activation_scheme = "static"

    def read(self, checkpoint: Checkpoint, names: Sequence[str], dtype: torch.dtype) -> Matrix:
        stored = checkpoint.codes(names)
        ranges = stored.input_ranges(stored.codes.shape[1])
        return Matrix(stored.codes, stored.scales[None], stored.bias[None], *ranges)


def default_method(spec: Spec) -> QuantMethod:
    return W8A8OnLoad() if spec.int8 else QuantMethod()


def stored_method(config: QuantConfig, name: str) -> QuantMethod:
    """The method for the weight `name` of a checkpoint that is already INT8."""
    methods = {None: QuantMethod, "dynamic": W8A8Dynamic, "static": W8A8Static}
    return methods[config.activation_scheme(name)]()


@dataclass(frozen=True)
class MatrixWeight(Weight):
    """Declares a `Matrix`. Its `read` takes the checkpoint and the module's prefix.

    If it is `lazy` and the checkpoint is streamed, `forward` gets `read` itself, with those two.
    """

    read: Callable[..., Matrix]
    lazy: bool = False

    def load(self, checkpoint: Checkpoint, prefix: str, attribute: str, key: str) -> Tensors:
        if self.lazy and checkpoint.streaming:
            return {key: partial(self.read, checkpoint, prefix)}
        fields = self.read(checkpoint, prefix)._asdict().items()
        return {f"{key}.{field}": tensor for field, tensor in fields if tensor is not None}

    def among(self, weights: Tensors, key: str) -> Any:
        return weights.get(key) or Matrix._make(weights.get(f"{key}.{f}") for f in Matrix._fields)
