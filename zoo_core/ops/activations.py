"""Pointwise functions of a tile, in FP32. PyPTO's own sigmoid raises on a ragged tile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import pypto
from torch import Tensor
from torch.nn import functional

from zoo_core.ops.tiles import Tile

__all__ = [
    "Activation",
    "GatedActivation",
    "gelu",
    "gelu_tanh",
    "sigmoid",
    "silu",
    "soft_cap",
    "softplus",
]

Activation: TypeAlias = Literal["silu", "gelu", "gelu_new", "gelu_pytorch_tanh", "relu"]
"""An MLP's activation, under transformers' name. The two longer names are GELU's tanh form."""


@dataclass(frozen=True)
class GatedActivation:
    """A function of a gate and an up projection, in place of activation(gate) * up."""

    emit: Callable[[Tile, Tile], Tile]
    naive: Callable[[Tensor, Tensor], Tensor]


# Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
_ERFC_SLOPE = 0.3275911
_ERFC_SERIES = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _one_plus_exp_minus(x: Tile) -> Tile:
    return pypto.exp(x * -1.0) + 1.0


def sigmoid(x: Tile) -> Tile:
    """1 / (1 + exp(-x))."""
    ones = pypto.full(x.shape, 1.0, pypto.DT_FP32, valid_shape=x.valid_shape)
    return ones / _one_plus_exp_minus(x)


def silu(x: Tile) -> Tile:
    """x * sigmoid(x)."""
    return x / _one_plus_exp_minus(x)


def softplus(x: Tile) -> Tile:
    """log(1 + exp(x)), written so that exp cannot overflow."""
    small = pypto.exp(pypto.abs(x) * -1.0)
    rounded = small + 1.0
    # The last term restores what that sum rounded away, which below -17 is the whole result.
    return pypto.maximum(x, 0.0) + pypto.log(rounded) + (small - (rounded - 1.0)) / rounded


def gelu_tanh(x: Tile) -> Tile:
    """GELU's tanh approximation. PyPTO has no tanh, but (1 + tanh(u)) / 2 is sigmoid(2u)."""
    return x / _one_plus_exp_minus((x * x * 0.044715 + 1.0) * x * (2 * math.sqrt(2 / math.pi)))


def gelu(x: Tile) -> Tile:
    """x times the normal distribution's CDF at x."""
    size = pypto.abs(x)
    base = size * (_ERFC_SLOPE / math.sqrt(2)) + 1.0
    tail = size * pypto.exp(x * x * -0.5) / base
    series = base * _ERFC_SERIES[1] + _ERFC_SERIES[0]
    for coefficient in _ERFC_SERIES[2:]:
        series = series / base + base * coefficient
    return pypto.maximum(x, 0.0) - tail * series / base * 0.5


def soft_cap(x: Tile, cap: float) -> Tile:
    """cap * tanh(x / cap)."""
    return sigmoid(x * (2.0 / cap)) * (2.0 * cap) - cap


_TANH_GELU = gelu_tanh, partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[Activation, tuple[Callable[[Tile], Tile], Callable[[Tensor], Tensor]]] = {
    "silu": (silu, functional.silu),
    "gelu": (gelu, functional.gelu),
    "gelu_new": _TANH_GELU,
    "gelu_pytorch_tanh": _TANH_GELU,
    "relu": (lambda x: pypto.maximum(x, 0.0), functional.relu),
}
"""Each activation on a tile, and in torch."""


def gated(
    gate: Tile, up: Tile, limit: float | None, activation: Activation | GatedActivation = "silu"
) -> Tile:
    """activation(gate) * up, clamped first if there is a limit."""
    if limit is not None:
        gate = pypto.minimum(gate, limit)
        up = pypto.maximum(pypto.minimum(up, limit), -limit)
    if isinstance(activation, GatedActivation):
        return activation.emit(gate, up)
    return ACTIVATIONS[activation][0](gate) * up


def naive_gated(
    gate: Tensor, up: Tensor, limit: float | None, activation: Activation | GatedActivation = "silu"
) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if isinstance(activation, GatedActivation):
        return activation.naive(gate, up)
    return ACTIVATIONS[activation][1](gate) * up
