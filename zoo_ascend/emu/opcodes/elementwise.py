"""Arithmetic, comparisons and reductions."""

import torch
from torch import Tensor

from zoo_ascend.emu.memory import blank, fit
from zoo_ascend.emu.opcodes.table import Function, aligned, opcode, scalar_of
from zoo_ascend.graph.ir import Op

_SINCE_0_2_1 = "acos acosh asin asinh atan atanh cosh erf erfc isnan sinh tan tanh"
_UNARY: dict[str, Function] = {
    "ABS": torch.abs,
    "BITWISENOT": torch.bitwise_not,
    "CEIL": torch.ceil,
    "COS": torch.cos,
    "EXP": torch.exp,
    "EXP2": torch.exp2,
    "EXPM1": torch.expm1,
    "FLOOR": torch.floor,
    "ISFINITE": torch.isfinite,
    "LN": torch.log,
    "LOG1P": torch.log1p,
    "LOGICALNOT": torch.logical_not,
    "NEG": torch.neg,
    "RECIPROCAL": torch.reciprocal,
    "REGISTER_COPY": lambda x: x,
    "RELU": torch.relu,
    "RSQRT": torch.rsqrt,
    "SIGN": torch.sign,
    "SIGNBIT": torch.signbit,
    "SIN": torch.sin,
    "SQRT": torch.sqrt,
    "TRUNC": torch.trunc,
    **{name.upper(): getattr(torch, name) for name in _SINCE_0_2_1.split()},
}
_BINARY: dict[str, Function] = {
    "ADD": torch.add,
    "ATAN2": torch.atan2,
    "BITWISEAND": torch.bitwise_and,
    "BITWISELEFTSHIFT": torch.bitwise_left_shift,
    "BITWISEOR": torch.bitwise_or,
    "BITWISERIGHTSHIFT": torch.bitwise_right_shift,
    "BITWISEXOR": torch.bitwise_xor,
    "COPYSIGN": torch.copysign,
    "DIV": torch.div,
    "EXPANDEXPDIF": lambda a, b: torch.exp(a - b),
    "FLOORDIV": torch.floor_divide,
    "GCD": torch.gcd,
    "HYPOT": torch.hypot,
    "LOGICALAND": torch.logical_and,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "MOD": torch.fmod,
    "MUL": torch.mul,
    "POW": torch.pow,
    "REM": torch.remainder,
    "SUB": torch.sub,
}
_WITH_SCALAR: dict[str, Function] = {
    **{f"{name}S": function for name, function in _BINARY.items()},
    "LReLU": lambda x, slope: torch.where(x < 0, x * slope, x),
    "MAXS": torch.maximum,
    "MINS": torch.minimum,
    "REMRS": torch.remainder,
    "SBITWISELEFTSHIFT": lambda x, value: value << x,
    "SBITWISERIGHTSHIFT": lambda x, value: value >> x,
}
REDUCTIONS: dict[str, Function] = {
    "ROWARGMAX_SINGLE": torch.argmax,
    "ROWARGMIN_SINGLE": torch.argmin,
    "ROWMAX_SINGLE": torch.amax,
    "ROWMIN_SINGLE": torch.amin,
    "ROWPROD_SINGLE": torch.prod,
    "ROWSUM_SINGLE": torch.sum,
}
_COMPARISONS: list[Function] = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]
# Each element of their result depends only on the same element of each operand.
POINTWISE = frozenset(
    [*_UNARY, *_BINARY, *_WITH_SCALAR, "CAST", "CMP", "CMPS", "WHERE_TT", "WHERE_TS", "WHERE_ST"]
)


@opcode(*_UNARY)
def _unary(op: Op) -> Function:
    return _UNARY[op.opcode]


@opcode(*_BINARY)
def _binary(op: Op) -> Function:
    return aligned(op, _BINARY[op.opcode])


@opcode(*_WITH_SCALAR)
def _with_scalar(op: Op) -> Function:
    function = _WITH_SCALAR[op.opcode]
    value = torch.tensor(scalar_of(op), dtype=op.inputs[0].dtype)
    if op.attrs.get("reverseOperand"):
        return lambda x: function(value, x)
    return lambda x: function(x, value)


@opcode("AXPY")
def _axpy(op: Op) -> Function:
    alpha = scalar_of(op)
    return aligned(op, lambda y, x: y + alpha * x)


@opcode(*REDUCTIONS)
def _reduce(op: Op) -> Function:
    function, axis, dtype = REDUCTIONS[op.opcode], op.attrs["AXIS"], op.outputs[0].dtype

    def run(x: Tensor) -> Tensor:
        if not x.shape[axis]:
            return blank(x.sum(axis, keepdim=True).shape, dtype)
        reduced: Tensor = function(x, axis, True)
        return reduced if reduced.dtype is dtype else reduced.to(dtype)

    return run


@opcode("CMP", "CMPS")
def _compare(op: Op) -> Function:
    function = _COMPARISONS[op.attrs["cmp_operation"]]
    if op.opcode == "CMP":
        return aligned(op, function)
    value = scalar_of(op)
    return lambda x: function(x, value)


@opcode("WHERE_TT", "WHERE_TS", "WHERE_ST")
def _where(op: Op) -> Function:
    if op.opcode == "WHERE_TT":
        return aligned(op, torch.where)
    value = scalar_of(op)
    if op.opcode == "WHERE_TS":
        return aligned(op, lambda condition, x: torch.where(condition, x, value))
    return aligned(op, lambda condition, x: torch.where(condition, value, x))


@opcode("WHERE_SS")
def _where_scalars(op: Op) -> Function:
    yes, no = (torch.tensor(value, dtype=op.outputs[0].dtype) for value in op.attrs["scalars"])
    return lambda condition: torch.where(condition, yes, no)


@opcode("ROUND")
def _round(op: Op) -> Function:
    return lambda x: torch.round(x.float(), decimals=op.attrs["decimals"]).to(x.dtype)


@opcode("PRELU")
def _prelu(op: Op) -> Function:
    return lambda x, slopes: torch.prelu(x, fit(slopes, x.shape[1:2]))


@opcode("CUM_SUM", "CUM_PROD")
def _cumulative(op: Op) -> Function:
    function = torch.cumsum if op.opcode == "CUM_SUM" else torch.cumprod
    axis, dtype = op.attrs["axis"], op.outputs[0].dtype
    return lambda x: function(x, axis, dtype=dtype)
