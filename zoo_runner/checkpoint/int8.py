"""A projection of an INT8 checkpoint, from what ModelSlim or compressed-tensors wrote."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Codes, Stored
from zoo_runner.checkpoint.quantized import require_finite
from zoo_runner.checkpoint.shards import FLOATS, Shards

# W8A8_MIX stores a static projection's tensors too, and `scale_bias` corrects an NPU operator that
# takes 4-bit codes. Neither changes what a dynamic INT8 matmul gives.
SUFFIXES = (
    *("weight_scale", "weight_offset", "weight_zero_point", "scale_bias"),
    *("input_scale", "input_offset", "input_zero_point", "deq_scale", "quant_bias"),
)
_NUMBERS = (*FLOATS, "I8", "I32", "I64")


def required(stored: Stored, present: Mapping[str, object]) -> tuple[str, ...]:
    """The suffixes that a projection cannot do without."""
    if stored.scheme != "W8A8":
        return ("weight_scale",)
    if present.keys() & {"deq_scale", "input_offset", "quant_bias"}:
        return "input_scale", "input_offset", "deq_scale", "quant_bias"
    return "input_scale", "weight_scale"


def names_beside(weight: str, names: Collection[str]) -> dict[str, str]:
    """The tensors that go with a weight, by their suffixes."""
    module = weight.removesuffix("weight")
    found = {suffix: module + suffix for suffix in SUFFIXES if module + suffix in names}
    if f"{module}scale" in names:  # CANN's converter keeps the FP8 checkpoint's name for it
        found.setdefault("weight_scale", f"{module}scale")
    return found


@dataclass(frozen=True)
class Projection:
    stored: Stored
    names: Mapping[str, str]
    """Of its weight, its bias and those beside them, by their suffixes."""
    files: Shards

    def check(self) -> None:
        """All but the codes are small, so their values are checked too."""
        (rows, columns), scheme = self.stored.shape, self.stored.scheme
        weight = self.files.headers[name := self.names["weight"]]
        if weight.dtype != "I8":
            raise ZooError(f"tensor {name} is {weight.dtype}, but its type {scheme} needs I8")
        packed = scheme == "W4A8_DYNAMIC" and weight.shape == (rows / 2, columns)
        weight.require_shape(name, weight.shape if packed else self.stored.shape)
        one: list[tuple[int, ...]] = [(1,), (), (1, 1)]
        each = [(rows, 1), (rows,)]
        for suffix in sorted(self.names.keys() - {"weight", "scale_bias"}):
            header = self.files.headers[name := self.names[suffix]]
            shapes = {"input": one, "weight": each + one}.get(suffix.split("_")[0], each)
            header.require_shape(name, header.shape if header.shape in shapes else shapes[0])
            floats = (*FLOATS, "I64") if suffix == "deq_scale" else FLOATS
            header.require_dtype(name, floats if suffix.endswith("scale") else _NUMBERS)
            require_finite(name, values := self._vector(suffix, -1))
            if suffix in ("weight_offset", "weight_zero_point") and values.any():
                raise ZooError(f"tensor {name} is not zero, but weights must be symmetric")
            if suffix == "input_scale" and scheme == "W8A8" and values <= 0:
                raise ZooError(f"tensor {name} is {float(values)}, but it must be positive")

    def read(self) -> Codes:
        rows, codes = self.stored.shape[0], self.files.mapped(self.names["weight"])
        if len(codes) != rows:  # output 2r is the low nibble of row r
            codes = torch.stack([codes << 4 >> 4, codes >> 4], dim=1).flatten(0, 1)
        each, one = partial(self._vector, size=rows), partial(self._vector, size=1)
        if self.stored.scheme != "W8A8":
            return Codes(codes, each("weight_scale"), each("bias"), torch.ones(1), torch.zeros(1))
        step = one("input_scale")
        if "deq_scale" in self.names:  # quant_bias holds the layer's bias already
            scales = each("deq_scale")
            return Codes(codes, scales, each("quant_bias") * scales, step, one("input_offset"))
        scales, offset = each("weight_scale") * step, one("input_zero_point")
        bias = each("bias") - offset * codes.sum(1, dtype=torch.int32) * scales
        return Codes(codes, scales, bias, step, offset)

    def _vector(self, suffix: str, size: int) -> Tensor:
        if suffix not in self.names:
            return torch.zeros(size)
        values = self.files.mapped(self.names[suffix])
        if suffix == "deq_scale" and values.dtype == torch.int64:  # FP32's bits, in the low half
            values = values.to(torch.int32).view(torch.float32)
        return values.float().flatten().expand(size)


def stacked(parts: list[Codes]) -> Codes:
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Codes(*(torch.cat(field) for field in fields))
