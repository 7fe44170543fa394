"""Norms, which take the FP32 residual stream and return a projection's input."""

from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.layers.declarations import if_stored, weight
from zoo_core.layers.module import Module
from zoo_core.ops.norm import layer_norm, rms_norm
from zoo_core.plugin import Spec, Stored, scale


def offset_scale(width: int, offset: float) -> Stored:
    """A norm's weight that is stored less `offset`."""
    return replace(scale(width), mean=1.0 - offset)


class RMSNorm(Module):
    """RMSNorm(x) * (offset + weight), in the spec's dtype. An INT8 checkpoint may add a bias."""

    def __init__(self, width: int, eps: float, spec: Spec, *, offset: float = 0.0) -> None:
        self.weight = weight(offset_scale(width, offset), prepare=lambda w: offset + w[None])
        self.bias = if_stored("bias", weight(Stored(shape=(width,), std=0.3)))
        sizes = width, eps, spec.dtype
        self.norm = if_stored("bias", rms_norm(*sizes, bias=True), rms_norm(*sizes))

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.weight, self.bias)


class PostRMSNorm(Module):
    """residual + RMSNorm(x) * (offset + weight), in FP32: the second norm of a sandwich."""

    def __init__(self, width: int, eps: float, *, offset: float = 0.0) -> None:
        self.weight = weight(offset_scale(width, offset), prepare=lambda w: offset + w[None])
        self.post_norm = rms_norm(width, eps, torch.float32, residual=True)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.post_norm(x, self.weight, residual)


class LayerNorm(Module):
    """LayerNorm with a weight and a bias, in the spec's dtype."""

    def __init__(self, width: int, eps: float, spec: Spec) -> None:
        self.weight = weight(scale(width))
        self.bias = weight(Stored(shape=(width,), std=0.3))
        self.norm = layer_norm(width, eps, spec.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x, self.weight, self.bias)
