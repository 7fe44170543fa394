"""Feed transformers' experts from a checkpoint that stores them one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_core.reference.stored import StoredTensors


class _ByExpert:
    def __init__(self, read: Callable[[int], Tensor]) -> None:
        self._read = read

    def __getitem__(self, expert: Tensor) -> Tensor:
        return self._read(int(expert))


def stream_experts(
    module: Any,
    tensors: StoredTensors,
    prefix: str,
    parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    """Only the experts that a token reaches are read.

    transformers' eager loop indexes its two stacked parameters one expert at a time.
    """

    def pieces(expert: int, wanted: Sequence[str]) -> Tensor:
        names = (f"{prefix}.{expert}.{part}.weight" for part in wanted)
        return torch.cat([piece for name in names for piece in tensors.pieces(name)])

    del module.gate_up_proj, module.down_proj
    module.gate_up_proj = _ByExpert(lambda expert: pieces(expert, parts[:2]))
    module.down_proj = _ByExpert(lambda expert: pieces(expert, parts[2:]))
