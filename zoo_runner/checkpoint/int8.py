"""A projection of an INT8 checkpoint, from what ModelSlim or compressed-tensors wrote."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Codes, Stored
from zoo_runner.checkpoint.shards import FLOATS, Header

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
    if "deq_scale" in present or "input_offset" in present:
        return "input_scale", "input_offset", "deq_scale", "quant_bias"
    return "input_scale", "weight_scale"


def check(name: str, stored: Stored, weight: Header, beside: Mapping[str, Header]) -> None:
    rows, columns = stored.shape
    if weight.dtype != "I8":
        raise ZooError(f"tensor {name} is {weight.dtype}, but its type {stored.scheme} needs I8")
    packed = stored.scheme == "W4A8_DYNAMIC" and weight.shape == (rows / 2, columns)
    weight.require_shape(name, weight.shape if packed else stored.shape)
    one: list[tuple[int, ...]] = [(1,), (), (1, 1)]
    each = [(rows, 1), (rows,)]
    for suffix in beside.keys() - {"scale_bias"}:
        header, own = beside[suffix], name.removesuffix("weight") + suffix
        shapes = {"input": one, "weight": each + one}.get(suffix.split("_")[0], each)
        header.require_shape(own, header.shape if header.shape in shapes else shapes[0])
        floats = (*FLOATS, "I64") if suffix == "deq_scale" else FLOATS
        header.require_dtype(own, floats if suffix.endswith("scale") else _NUMBERS)


def read(name: str, stored: Stored, tensor: Callable[[str], Tensor | None]) -> Codes:
    """`tensor` reads the module's tensor with a suffix, if there is one."""
    rows = stored.shape[0]

    def vector(suffix: str, size: int = rows) -> Tensor:
        values = tensor(suffix)
        if values is None:
            return torch.zeros(size)
        if suffix == "deq_scale" and values.dtype == torch.int64:  # FP32's bits, in the low half
            values = values.to(torch.int32).view(torch.float32)
        return values.float().flatten().expand(size)

    for suffix in ("weight_offset", "weight_zero_point"):
        if vector(suffix).any():
            raise ZooError(f"the {suffix} of {name} is not zero, but weights must be symmetric")
    codes = tensor("weight")
    assert codes is not None
    if len(codes) != rows:  # output 2r is the low nibble of row r
        codes = torch.stack([codes << 4 >> 4, codes >> 4], dim=1).flatten(0, 1)
    if stored.scheme != "W8A8":
        return Codes(codes, vector("weight_scale"), vector("bias"), torch.ones(1), torch.zeros(1))
    step = vector("input_scale", 1)
    if not 0 < step < torch.inf:
        raise ZooError(f"the input_scale of {name} is {float(step)}, but it must be positive")
    if tensor("deq_scale") is not None:  # quant_bias holds the layer's bias already
        scales = vector("deq_scale")
        return Codes(codes, scales, vector("quant_bias") * scales, step, vector("input_offset", 1))
    scales, offset = vector("weight_scale") * step, vector("input_zero_point", 1)
    bias = vector("bias") - offset * codes.sum(1, dtype=torch.int32) * scales
    return Codes(codes, scales, bias, step, offset)


def stacked(parts: list[Codes]) -> Codes:
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    return Codes(*(torch.cat(field) for field in fields))
