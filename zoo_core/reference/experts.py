"""Feed transformers' experts from a checkpoint that stores them one by one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_core.reference.quantized import through_int8
from zoo_core.reference.stored import StoredTensors


class _Int8Weight:
    """Stands for a weight in `functional.linear`, the one place that sees the expert's input."""

    def __init__(self, weight: Tensor) -> None:
        self.rounded = through_int8(weight)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Any:
        return function(through_int8(args[0]), args[1].rounded)


class _ByExpert:
    def __init__(self, read: Callable[[int], object]) -> None:
        self._read = read

    def __getitem__(self, expert: Tensor) -> object:
        return self._read(int(expert))


def stream_experts(
    module: Any,
    tensors: StoredTensors,
    prefix: str,
    int8: bool = False,
    parts: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
) -> None:
    """Only the experts that a token reaches are read.

    transformers' eager loop indexes its two stacked parameters one expert at a time.
    """

    def pieces(expert: int, wanted: Sequence[str]) -> object:
        names = (f"{prefix}.{expert}.{part}.weight" for part in wanted)
        weight = torch.cat([piece for name in names for piece in tensors.pieces(name)])
        return _Int8Weight(weight) if int8 else weight

    del module.gate_up_proj, module.down_proj
    module.gate_up_proj = _ByExpert(lambda expert: pieces(expert, parts[:2]))
    module.down_proj = _ByExpert(lambda expert: pieces(expert, parts[2:]))
