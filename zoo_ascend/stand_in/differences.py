"""The few of torch's ops whose results on a card are not those of its CPU code."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _on_the_cube(op: Callable[..., Tensor], *operands: Tensor, **factors: Any) -> Tensor:
    """The cube accumulates 16-bit products in FP32, and rounds once."""
    if {x.dtype for x in operands} not in ({torch.bfloat16}, {torch.float16}):
        return op(*operands, **factors)
    return op(*(x.float() for x in operands), **factors).to(operands[0].dtype)


def _top_k(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """A card sorts its result even when it need not, and PyPTO's own tests rely on that."""
    return aten.topk.default(x, k, dim, largest, True)


def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0, **options: Any) -> Tensor:
    """A card draws for integer tensors too."""
    if x.is_floating_point():
        return x.uniform_(low, high, **options)
    return x.copy_(torch.empty(x.shape).uniform_(low, high, **options))


_DIFFERENT: dict[object, Callable[..., Any]] = {
    **{op: partial(_on_the_cube, op) for op in (aten.mm.default, aten.bmm.default)},
    aten.addmm.default: partial(_on_the_cube, aten.addmm.default),
    aten.topk.default: _top_k,
    aten.uniform_.default: _uniform,
}


def as_on_a_card(op: Callable[..., Any]) -> Callable[..., Any]:
    return _DIFFERENT.get(op, op)
