"""MXFP4 experts: each 32 inputs are 16 bytes of FP4 codes, low nibble first, and a power of two."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from zoo_core.layers import FusedExperts
from zoo_core.plugin import Checkpoint, Stored

_VALUES = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_PAIRS = torch.cartesian_prod(_VALUES, _VALUES).flip(1)  # the two values of each byte


class MXFP4Experts(FusedExperts):
    def layout(self, name: str, stack: Stored) -> Mapping[str, Stored]:
        blocks = (*stack.shape[:2], stack.shape[2] // 32)
        usual = 127 + round(math.log2(stack.std / _VALUES.std()))  # for synthetic weights
        return {
            f"{name}_blocks": Stored(
                shape=(*blocks, 16), dtype=torch.uint8, choices=range(256), parameters_per_element=2
            ),
            f"{name}_scales": Stored(
                shape=blocks,
                dtype=torch.uint8,
                choices=(usual - 1, usual),
                parameters_per_element=0,
            ),
        }

    def read(self, checkpoint: Checkpoint, name: str, expert: int, rows: slice) -> Tensor:
        codes = checkpoint.entry(f"{name}_blocks", expert)[rows]
        scales = checkpoint.entry(f"{name}_scales", expert)[rows].view(torch.float8_e8m0fnu)
        values = _PAIRS.to(codes.device)[codes.int()].flatten(2)
        return (values * scales.float()[..., None]).flatten(1)
