"""The table of opcodes. An entry takes the op, and returns the function that runs it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault, fit
from zoo_ascend.graph.dtypes import torch_dtype
from zoo_ascend.graph.ir import Op
from zoo_core.errors import ZooError

Function = Callable[..., Any]
Builder = Callable[[Op], Function]

_BUILDERS: dict[str, Builder] = {}
# These also get their output's valid shape. Then comes the symbolic scalar, if the op has one.
SHAPED = frozenset(["VEC_DUP", "EXPAND", "RANGE", "FILLPAD"])


def implementation(op: Op, kernel: str) -> Function:
    if op.opcode not in _BUILDERS:
        raise ZooError(f"kernel {kernel}, {op.location}: emu does not know the opcode {op.opcode}")
    try:
        function = _BUILDERS[op.opcode](op)
    except KernelFault as error:
        raise ZooError(f"kernel {kernel}, {op.location}: {error}") from error
    # Coverage hands the emulator graphs in which some ops carry a wrapper that watches them.
    wrapper: Callable[[Function], Function] | None = op.attrs.get("wrapper")
    return wrapper(function) if wrapper else function


def opcode(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        _BUILDERS.update(dict.fromkeys(names, builder))
        return builder

    return register


def scalar_of(op: Op, name: str = "SCALAR") -> float:
    """One that is too large for its type becomes infinite, as in C. torch would refuse it."""
    value: float = op.attrs[name]["value"]
    dtype = torch_dtype(op.attrs[name]["data_type"])
    if dtype.is_floating_point and abs(value) > torch.finfo(dtype).max:
        return torch.tensor(value, dtype=torch.float64).to(dtype).item()
    return value


def aligned(op: Op, function: Function) -> Function:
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

    def conformed(*operands: Tensor) -> Any:
        shapes = [operand.shape for operand in operands]
        valid = [shapes[leader][axis] for axis, leader in enumerate(leaders)]
        fitted = (
            fit(operand, tuple(1 if one else n for one, n in zip(flags, valid, strict=True)))
            for operand, flags in zip(operands, broadcasts, strict=True)
        )
        return function(*fitted)

    @lru_cache(maxsize=64)
    def agree(first: torch.Size, second: torch.Size) -> bool:
        sizes = zip(first, second, *broadcasts, strict=True)
        return all(a == b or (a == 1 and wide) or (b == 1 and other) for a, b, wide, other in sizes)

    def binary(a: Tensor, b: Tensor) -> Any:
        return function(a, b) if agree(a.shape, b.shape) else conformed(a, b)

    return binary if len(op.inputs) == 2 else conformed
