"""What a checkpoint should hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeAlias

import torch
from torch import Tensor

Part: TypeAlias = int | Literal["embedding", "head", "draft", "draft_head"]
"""What is loaded at one time: a layer by its number, or one of the model's ends."""
Storage: TypeAlias = Literal["float", "fp8", "fp8_e8m0", "fp4"]
"""How a matrix is stored under a quantised config."""


@dataclass(frozen=True, kw_only=True)
class Stored:
    """One tensor in a checkpoint. Synthetic weights draw it from a normal distribution."""

    shape: tuple[int, ...]
    mean: float = 0.0
    std: float = 1.0
    optional: bool = False
    storage: Storage = "float"
    """How synthetic weights store it if the config is quantised. A file is read as it comes."""
    ids_below: int | None = None
    """Set for a table of integers. They are drawn distinct within a row."""
    aliases: tuple[str, ...] = ()
    """Other names that a file may store it under."""


Layout: TypeAlias = Mapping[str, Stored]
"""Every tensor that a checkpoint stores, by name."""


class Checkpoint(Protocol):
    """A checkpoint's tensors, under the layout's names."""

    streaming: bool
    """Whether memory matters more than speed, so that weights may be read again at each use."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """The tensor's values in `dtype`. It may be shared or mapped: do not write to it."""

    def stack(self, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        """Matrices of one width, one below another."""


def skipped(*prefixes: str) -> dict[str, Stored]:
    """Entries for tensors that a checkpoint may hold, and that the model knowingly leaves out."""
    return {f"{prefix}*": Stored(shape=(), optional=True) for prefix in prefixes}


def stored_elements(layout: Layout) -> int:
    return sum(math.prod(stored.shape) for stored in layout.values() if not stored.optional)


def matrix(outputs: int, inputs: int, storage: Storage = "float") -> Stored:
    """A matrix [outputs, inputs], drawn so that its outputs are as large as its inputs."""
    return Stored(shape=(outputs, inputs), std=inputs**-0.5, storage=storage)


def scale(width: int) -> Stored:
    """A norm's weight. Drawn well away from 1, where dropping it would go unseen."""
    return Stored(shape=(width,), mean=1.0, std=0.3)
