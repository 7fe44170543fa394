"""What each opcode computes. An entry takes the op, and returns the function that runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.graph.ir import Op
from zoo_core.platforms.emu.memory import KernelFault, Shape, blank, fit

Function = Callable[..., Any]
Builder = Callable[[Op], Function]

_LARGE_MATRIX = 2**19
_BUILDERS: dict[str, Builder] = {}
SHAPED = frozenset(["VEC_DUP", "EXPAND", "RANGE", "FILLPAD"])  # also get their valid output shape


def implementation(op: Op, kernel: str) -> Function:
    if op.opcode not in _BUILDERS:
        raise ZooError(f"kernel {kernel}, {op.location}: emu does not know the opcode {op.opcode}")
    try:
        return _BUILDERS[op.opcode](op)
    except KernelFault as error:
        raise ZooError(f"kernel {kernel}, {op.location}: {error}") from error


def opcode(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def _scalar(op: Op, name: str = "SCALAR") -> float:
    value: float = op.attrs[name]["value"]
    return value


def _aligned(op: Op, function: Function) -> Function:
    """Give the operands one valid shape, keeping only the broadcasts that the graph declares."""
    result = op.outputs[0].shape
    broadcasts = [
        tuple(size == 1 and full != 1 for size, full in zip(value.shape, result, strict=True))
        for value in op.inputs
    ]
    leaders = [
        next((i for i, flags in enumerate(broadcasts) if not flags[axis]), 0)
        for axis in range(len(result))
    ]

    def run(*operands: Tensor) -> Any:
        shapes = [operand.shape for operand in operands]
        if shapes.count(shapes[0]) == len(shapes):
            return function(*operands)
        valid = [shapes[leader][axis] for axis, leader in enumerate(leaders)]
        fitted = (
            fit(operand, tuple(1 if one else n for one, n in zip(flags, valid, strict=True)))
            for operand, flags in zip(operands, broadcasts, strict=True)
        )
        return function(*fitted)

    return run


_UNARY: dict[str, Function] = {
    "ABS": torch.abs,
    "EXP": torch.exp,
    "LN": torch.log,
    "NEG": torch.neg,
    "RECIPROCAL": torch.reciprocal,
    "REGISTER_COPY": lambda x: x,
    "RELU": torch.relu,
    "RSQRT": torch.rsqrt,
    "SQRT": torch.sqrt,
}
_BINARY: dict[str, Function] = {
    "ADD": torch.add,
    "DIV": torch.div,
    "MAXIMUM": torch.maximum,
    "MINIMUM": torch.minimum,
    "MUL": torch.mul,
    "SUB": torch.sub,
}
_WITH_SCALAR: dict[str, Function] = {
    "ADDS": torch.add,
    "DIVS": torch.div,
    "MAXS": torch.maximum,
    "MINS": torch.minimum,
    "MULS": torch.mul,
    "SUBS": torch.sub,
}
_REDUCTIONS: dict[str, Function] = {
    "ROWMAX_SINGLE": torch.amax,
    "ROWMIN_SINGLE": torch.amin,
    "ROWSUM_SINGLE": torch.sum,
}
_COMPARISONS: list[Function] = [torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge]


@opcode(*_UNARY)
def _unary(op: Op) -> Function:
    return _UNARY[op.opcode]


@opcode(*_BINARY)
def _binary(op: Op) -> Function:
    return _aligned(op, _BINARY[op.opcode])


@opcode(*_WITH_SCALAR)
def _with_scalar(op: Op) -> Function:
    function = _WITH_SCALAR[op.opcode]
    value = torch.tensor(_scalar(op), dtype=op.inputs[0].dtype)
    if op.attrs.get("reverseOperand"):
        return lambda x: function(value, x)
    return lambda x: function(x, value)


@opcode(*_REDUCTIONS)
def _reduce(op: Op) -> Function:
    function, axis, dtype = _REDUCTIONS[op.opcode], op.attrs["AXIS"], op.outputs[0].dtype

    def run(x: Tensor) -> Tensor:
        if not x.shape[axis]:
            return blank(x.sum(axis, keepdim=True).shape, dtype)
        reduced: Tensor = function(x, axis, keepdim=True)
        return reduced.to(dtype)

    return run


@opcode("CMP", "CMPS")
def _compare(op: Op) -> Function:
    if op.attrs["cmp_mode"]:
        raise KernelFault("emu does not know comparisons that pack their results in bits")
    function = _COMPARISONS[op.attrs["cmp_operation"]]
    if op.opcode == "CMP":
        return _aligned(op, function)
    value = _scalar(op)
    return lambda x: function(x, value)


@opcode("WHERE_TT", "WHERE_TS", "WHERE_ST")
def _where(op: Op) -> Function:
    if op.opcode == "WHERE_TT":
        return _aligned(op, torch.where)
    value = _scalar(op)
    if op.opcode == "WHERE_TS":
        return _aligned(op, lambda condition, x: torch.where(condition, x, value))
    return _aligned(op, lambda condition, x: torch.where(condition, value, x))


def _round_half_away(x: Tensor) -> Tensor:
    return torch.where((x - x.trunc()).abs() == 0.5, x.trunc() + x.sign(), x.round())


# By CastMode. PyPTO's docs, not its interpreter, say what the default and ROUND do.
_ROUNDINGS: list[Function] = [
    *(torch.trunc, torch.round, _round_half_away, torch.floor, torch.ceil, torch.trunc)
]


@opcode("CAST")
def _cast(op: Op) -> Function:
    source, dtype, mode = op.inputs[0].dtype, op.outputs[0].dtype, op.attrs["mode"]
    if source.is_floating_point and not dtype.is_floating_point:
        return lambda x: _ROUNDINGS[mode](x.float()).to(dtype)
    if mode > 1 and source.is_floating_point:
        raise KernelFault("emu rounds casts between floating-point types only to nearest even")
    return lambda x: x.to(dtype)


@opcode("A_MUL_B")
def _matmul(op: Op) -> Function:
    if len(op.inputs) > 2 or op.attrs.get("relu_type"):
        raise KernelFault("emu does not know matmul's extend_params")
    dtype = op.outputs[0].dtype
    # The cube accumulates in FP32 or INT32. FP64 holds every INT32 exactly.
    wide = torch.float32 if op.inputs[0].dtype.is_floating_point else torch.float64
    transpose_a, transpose_b = op.attrs["trans_a"], op.attrs["trans_b"]
    # oneDNN's FP32 product is up to twice as fast as torch's default, once its set-up is repaid.
    form = (wide, len(op.inputs[0].shape), transpose_a, transpose_b)
    projection = torch.backends.mkldnn.is_available() and form == (torch.float32, 2, False, True)

    def run(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.to(wide), b.to(wide)
        if projection and b.numel() >= _LARGE_MATRIX and len(a) and a.shape[1] == b.shape[1]:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
            return product.to(dtype)
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        if a.shape[-1] != b.shape[-2]:
            b = fit(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]))
        return (a @ b).to(dtype)

    return run


@opcode("VEC_DUP")
def _full(op: Op) -> Function:
    value, dtype = _scalar(op), op.outputs[0].dtype
    return lambda valid: torch.full(valid, value, dtype=dtype)


@opcode("RANGE")
def _range(op: Op) -> Function:
    start, step, dtype = _scalar(op, "START"), _scalar(op, "STEP"), op.outputs[0].dtype
    return lambda valid: start + step * torch.arange(valid[0], dtype=dtype)


@opcode("EXPAND")
def _expand(op: Op) -> Function:
    declared = op.inputs[0].shape

    def run(x: Tensor, valid: Shape) -> Tensor:
        kept = tuple(1 if size == 1 else n for size, n in zip(declared, valid, strict=True))
        return fit(x, kept).expand(valid)

    return run


@opcode("FILLPAD")
def _fill_padding(op: Op) -> Function:
    value = _scalar(op)
    return lambda x, valid: fit(x, valid, value)


@opcode("TRANSPOSE_VNCHWCONV", "TRANSPOSE_MOVEOUT", "TRANSPOSE_MOVEIN")
def _transpose(op: Op) -> Function:
    first, second = op.attrs["shape"]
    return lambda x: x.transpose(first, second)


def _checked(indices: Tensor, size: int) -> Tensor:
    if indices.numel():
        lowest, highest = (int(end) for end in torch.aminmax(indices))
        if lowest < 0 or highest >= size:
            raise KernelFault(f"index {lowest if lowest < 0 else highest} is outside 0..{size - 1}")
    return indices.long()


@opcode("GATHER")
def _index_select(op: Op) -> Function:
    axis = op.attrs["axis"] % len(op.inputs[0].shape)

    def run(table: Tensor, indices: Tensor) -> Tensor:
        rows = table.index_select(axis, _checked(indices, table.shape[axis]).flatten())
        return torch.unflatten(rows, axis, indices.shape)

    return run


@opcode("GATHER_IN_UB", "GATHER_IN_L1")
def _paged_gather(op: Op) -> Function:
    page_size = op.attrs.get("blocksize") or op.attrs["block_size"]

    def run(cache: Tensor, positions: Tensor, block_table: Tensor) -> Tensor:
        places = _checked(positions, block_table.shape[1] * page_size)[0]
        rows = block_table[0, places // page_size] * page_size + places % page_size
        return cache.index_select(0, _checked(rows, len(cache)))

    return run


@opcode("CUM_SUM")
def _cumulative_sum(op: Op) -> Function:
    axis, dtype = op.attrs["axis"], op.outputs[0].dtype
    return lambda x: x.cumsum(axis, dtype=dtype)


@opcode("GATHER_ELEMENT")
def _gather(op: Op) -> Function:
    axis = op.attrs["axis"]
    return lambda x, indices: x.gather(axis, _checked(indices, x.shape[axis]))


@opcode("INDEX_OUTCAST")
def _scatter_rows(op: Op) -> Function:
    def run(rows: Tensor, indices: Tensor, target: Tensor) -> Tensor:
        flat = target.view(-1, target.shape[-1])
        rows = fit(rows.flatten(0, -2), (indices.numel(), flat.shape[1]))
        flat[_checked(indices, len(flat)).flatten()] = rows
        return target

    return run


@opcode("TOPK")
def _top_k(op: Op) -> Function:
    count, axis, largest = op.attrs["kvalue"], op.attrs["axis"], bool(op.attrs["order"])

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.topk(count, axis, largest)
        return values, indices.int()

    return run
