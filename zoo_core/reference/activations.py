"""What `reference_forward` returns. Tensors have a row a token, one sequence after another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class StageReference:
    output: Tensor
    """The residual stream after the stage, and so the next stage's input."""


@dataclass(frozen=True, kw_only=True)
class Reference:
    embedding: Tensor
    layers: Sequence[Mapping[str, StageReference]]
    logits: Tensor
