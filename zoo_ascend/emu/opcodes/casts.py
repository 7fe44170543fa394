"""Casts: their rounding and saturation."""

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault
from zoo_ascend.emu.opcodes.table import Function, opcode
from zoo_ascend.graph.ir import Op

_TO_NEAREST_EVEN = 1
_SATURATION_OFF = 1
# Every other cast to an integer saturates, whatever is asked.
_CAN_WRAP = {
    *((torch.float16, dtype) for dtype in (torch.uint8, torch.int8, torch.int16)),
    *((dtype, torch.int16) for dtype in (torch.float32, torch.int32)),
    (torch.int64, torch.int32),
}
_QUICKER: dict[torch.dtype, Function] = {  # `to` spends longer choosing among its overloads
    torch.float32: Tensor.float,
    torch.bfloat16: Tensor.bfloat16,
}


def _round_half_away(x: Tensor) -> Tensor:
    return torch.where((x - x.trunc()).abs() == 0.5, x.trunc() + x.sign(), x.round())


# By CastMode. PyPTO's docs, not its interpreter, say what the default and ROUND do.
_ROUNDINGS: list[Function] = [
    *(torch.trunc, torch.round, _round_half_away, torch.floor, torch.ceil, torch.trunc)
]


@opcode("CAST")
def _cast(op: Op) -> Function:
    source, dtype, mode = op.inputs[0].dtype, op.outputs[0].dtype, int(op.attrs["mode"])
    if source == dtype and mode and dtype.is_floating_point:
        return _ROUNDINGS[mode]  # to a whole number, as the built-in sin and cos rely on
    if dtype.is_floating_point or dtype == torch.bool:
        if mode > _TO_NEAREST_EVEN and source.is_floating_point:
            raise KernelFault("emu rounds casts between floating-point types only to nearest even")
        return _QUICKER.get(dtype) or (lambda x: x.to(dtype))
    wraps = op.attrs.get("satmode") == _SATURATION_OFF and (source, dtype) in _CAN_WRAP
    limits = torch.iinfo(dtype)

    def run(x: Tensor) -> Tensor:
        if source.is_floating_point:
            x = _ROUNDINGS[mode](x.double()).clamp(-(2.0**63), 2.0**63 - 1024)
        return (x.long() if wraps else x.long().clamp(limits.min, limits.max)).to(dtype)

    return run


@opcode("VIEW_TYPE", "PACK", "UNPACK")
def _reinterpret(op: Op) -> Function:
    return lambda x: x.contiguous().view(op.outputs[0].dtype)
