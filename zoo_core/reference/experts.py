"""Feed transformers' experts one at a time, so that only those which a token reaches are read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo_core.reference.stored import StoredTensors
from zoo_core.reference.weights import StoredMatrix, rounded_product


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


@dataclass(frozen=True)
class _FusedMatrix:
    """Stands for a stacked parameter or, once it is indexed, for one expert's matrix."""

    read: Callable[[str, int], Tensor]
    name: str
    int8: bool
    expert: int = 0

    def __getitem__(self, expert: Tensor) -> "_FusedMatrix":
        return _FusedMatrix(self.read, self.name, self.int8, int(expert))

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any, kwargs: Any = None) -> Tensor:
        """Either `linear(x, matrix, ...)` or `x @ matrix`."""
        x, own, *bias = args
        matrix = own.read(own.name, own.expert).float()
        by_output = matrix if function is functional.linear else matrix.T
        return rounded_product(x, [by_output], *bias, **kwargs or {}, int8=own.int8)


def stream_fused_experts(
    module: Any, prefix: str, read: Callable[[str, int], Tensor], int8: bool = False
) -> None:
    """As `stream_experts`, for a layout or a format that the plugin reads by itself.

    `read(name, expert)` gives an expert's entry of the parameter `prefix`.gate_up_proj or
    `prefix`.down_proj, in the shape that transformers holds it in.
    """
    for leaf in ("gate_up_proj", "down_proj"):
        delattr(module, leaf)
        setattr(module, leaf, _FusedMatrix(read, f"{prefix}.{leaf}", int8))
