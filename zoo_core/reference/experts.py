"""Feed transformers' experts from a checkpoint that stores them one by one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from zoo_core.reference.stored import StoredTensors
from zoo_core.reference.weights import StoredMatrix


@dataclass(frozen=True)
class _ByExpert:
    tensors: StoredTensors
    prefix: str
    parts: Sequence[str]
    dtype: torch.dtype
    int8: bool

    def __getitem__(self, expert: Tensor) -> StoredMatrix:
        names = [f"{self.prefix}.{int(expert)}.{part}.weight" for part in self.parts]
        return StoredMatrix(self.tensors, names, self.dtype, int8=self.int8)


def stream_experts(
    module: Any,
    tensors: StoredTensors,
    prefix: str,
    int8: bool = False,
    parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    """Make `module`, a layer's experts, read from `prefix`.N only the experts that a token reaches.

    transformers' eager loop indexes its two stacked parameters one expert at a time.
    """
    dtype = module.down_proj.dtype
    del module.gate_up_proj, module.down_proj
    module.gate_up_proj = _ByExpert(tensors, prefix, parts[:2], dtype, int8)
    module.down_proj = _ByExpert(tensors, prefix, parts[2:], dtype, int8)
