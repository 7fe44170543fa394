"""The ops of torch-npu that tests compute their goldens with, written in plain torch."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.stand_in.memory import ND_FORMAT, CardTensor
from zoo_core.errors import ZooError

OPS: dict[str, Callable[..., Any]] = {}


class Format(IntEnum):
    NCHW = 0
    ND = ND_FORMAT
    FRACTAL_NZ = 29


def _op(function: Callable[..., Any]) -> Callable[..., Any]:
    OPS[function.__name__] = function
    return function


def _refuse(op: str, **unsupported: object) -> None:
    if given := [name for name, value in unsupported.items() if value is not None]:
        raise ZooError(f"on zoo's stand-in card, torch_npu.{op} does not take this {given[0]}")


def _to_int8(x: Tensor) -> Tensor:
    return x.round().clamp(-128, 127).to(torch.int8)


@_op
def npu_format_cast(x: Tensor, acl_format: int) -> Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    if not isinstance(result, CardTensor):
        raise ZooError(f"torch_npu.npu_format_cast needs a tensor on npu, not on {x.device}")
    result.npu_format = int(acl_format)
    return result


@_op
def get_npu_format(x: CardTensor) -> int:
    return x.npu_format


@_op
def npu_swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.float().chunk(2, dim)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


@_op
def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    """The result, and the reciprocal of the root mean square."""
    axes = tuple(range(-gamma.dim(), 0))
    reciprocal = torch.rsqrt(x.float().square().mean(axes, keepdim=True) + epsilon)
    return (x.float() * reciprocal * gamma.float()).to(x.dtype), reciprocal


@_op
def npu_dynamic_quant(
    x: Tensor, *, smooth_scales: Tensor | None = None, dst_type: object = None, **others: object
) -> tuple[Tensor, Tensor]:
    """Symmetric INT8, with a scale for each token."""
    _refuse("npu_dynamic_quant", dst_type=None if dst_type == torch.int8 else dst_type, **others)
    values = x.float() if smooth_scales is None else x.float() * smooth_scales.float()
    scale = values.abs().amax(-1, keepdim=True) / 127
    return _to_int8((values / scale).nan_to_num()), scale.squeeze(-1)


@_op
def npu_quantize(
    x: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    dtype: torch.dtype,
    axis: int = 1,
    div_mode: bool = True,
) -> Tensor:
    _refuse("npu_quantize", dtype=None if dtype in (torch.qint8, torch.int8) else dtype)
    values = x.float().movedim(axis, -1)
    values = values / scales.float() if div_mode else values * scales.float()
    if zero_points is not None:
        values = values + zero_points.float()
    return _to_int8(values).movedim(-1, axis)


@_op
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype = torch.int8,
    **others: object,
) -> Tensor:
    """An INT32 bias is added before the scales, and any other after them."""
    packed_scale = None if scale.is_floating_point() else scale
    _refuse("npu_quant_matmul", scale=packed_scale, **others)
    product = x1.double() @ x2.double()  # exact
    if bias is not None and not bias.is_floating_point():
        product = product + bias
    if output_dtype == torch.int32:
        return product.int()
    result = product.float() * scale.float()
    if pertoken_scale is not None:
        result = result * pertoken_scale.unsqueeze(-1)
    if bias is not None and bias.is_floating_point():
        result = result + bias.float()
    return _to_int8(result) if output_dtype == torch.int8 else result.to(output_dtype)
