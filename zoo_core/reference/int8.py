"""The reference's own reading of an INT8 projection, by the formulas of the tools that write it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from zoo_core.reference.quantized import through_int8

_PIECE_ROWS = 1024


@dataclass(frozen=True)
class Int8Projection:
    kind: str
    """ModelSlim's name for its type."""
    tensor: Callable[[str], Tensor | None]
    """Reads the module's tensor with a suffix, if it has one."""
    shards: int = 1

    def __call__(self, x: Tensor) -> Tensor:
        """The module's output, with its bias."""
        if self.kind != "W8A8":
            return self._times(through_int8(x, self.shards), self.values()) + self._or_zero("bias")
        step = self._get("input_scale").to(x.dtype).flatten()
        zero = self._or_zero("input_offset") + self._or_zero("input_zero_point")
        codes = (x / step + zero).round().clamp(-128, 127)
        if self.tensor("deq_scale") is None:
            return self._times((codes - zero) * step, self.values()) + self._or_zero("bias")
        product = self._times(codes, iter(torch.split(self._codes(), _PIECE_ROWS)))
        return (product + self._or_zero("quant_bias")) * self._deq_scale()

    def values(self) -> Iterator[Tensor]:
        """The weight in FP32, some rows at a time."""
        codes = self._codes()
        if self.kind == "W8A8" and self.tensor("deq_scale") is not None:
            scales = self._deq_scale() / self._or_zero("input_scale")
        else:
            scales = self._or_zero("weight_scale").expand(len(codes))
        for first in range(0, len(codes), _PIECE_ROWS):
            rows = slice(first, first + _PIECE_ROWS)
            yield codes[rows].float() * scales[rows, None]

    def _codes(self) -> Tensor:
        stored = self._get("weight")
        if self.kind != "W4A8_DYNAMIC" or len(stored) == self._get("weight_scale").numel():
            return stored
        both = stored.view(torch.uint8)
        nibbles = torch.empty(2 * len(both), both.shape[1], dtype=torch.int8)
        nibbles[0::2], nibbles[1::2] = both % 16, both // 16
        return torch.where(nibbles > 7, nibbles - 16, nibbles)

    def _deq_scale(self) -> Tensor:
        stored = self._get("deq_scale").flatten()
        if stored.is_floating_point():
            return stored.float()
        return torch.from_numpy((stored.numpy() % 2**32).astype(np.uint32).view(np.float32))

    def _get(self, suffix: str) -> Tensor:
        tensor = self.tensor(suffix)
        assert tensor is not None, suffix
        return tensor

    def _or_zero(self, suffix: str) -> Tensor:
        tensor = self.tensor(suffix)
        return torch.zeros(1) if tensor is None else tensor.float().flatten()

    @staticmethod
    def _times(x: Tensor, pieces: Iterator[Tensor]) -> Tensor:
        return torch.cat([functional.linear(x, piece.to(x.dtype)) for piece in pieces], dim=-1)
