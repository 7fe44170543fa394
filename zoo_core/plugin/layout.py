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
Scheme: TypeAlias = Literal["W8A8_DYNAMIC", "W8A8", "W4A8_DYNAMIC"]
"""How a checkpoint that is already INT8 stores a matrix, in ModelSlim's words. W8A8 is static."""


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
    """Other names that a file may store it under. A leading "model." may also come or go."""
    scheme: Scheme | None = None
    """`Decoder` sets it for each matrix that the checkpoint stores as integers."""
    input_shards: int = 1
    """`RowParallelLinear` sets it: in W8A8, each of so many runs of an input row has a scale."""
    stress: tuple[float, float] | None = None
    """A mean and a std for the logic twin, where it takes larger values to test the kernels."""
    stress_range: tuple[float, float] | None = None
    """In place of `stress`, for so few values that a draw could miss the ends: evenly spaced."""
    harsh: tuple[float, float] | None = None
    """The earlier name of `stress`."""
    dtype: torch.dtype | None = None
    """Set for a raw tensor, in a format of the plugin's. A file must have just this type."""
    choices: Sequence[float] = ()
    """For a raw tensor: the values that synthetic weights draw from evenly."""
    parameters_per_element: int = 1
    """2 for two weights in a byte, say, and 0 for their scales."""


Layout: TypeAlias = Mapping[str, Stored]
"""Every tensor that a checkpoint stores, by name."""


@dataclass(frozen=True)
class Codes:
    """INT8 matrices, one below another: y = (x's codes @ codes.T) * x's scale * scales + bias.

    Static inputs have a scale of 1 there, because `scales` and `bias` undo their rounding.
    """

    codes: Tensor
    scales: Tensor
    """[outputs]"""
    bias: Tensor
    """[outputs], with the projection's own bias in it."""
    input_scales: Tensor
    """[matrices]: a static input's code is round(x / its scale + its offset)."""
    input_offsets: Tensor

    def input_ranges(self, width: int) -> tuple[Tensor, Tensor]:
        """The inputs' scales and offsets, each repeated to [matrices, width]."""
        return self.input_scales[:, None].repeat(1, width), self.input_offsets[:, None].repeat(
            1, width
        )


class Checkpoint(Protocol):
    """A checkpoint's tensors, under the layout's names."""

    streaming: bool
    """Whether memory matters more than speed, so that weights may be read again at each use."""

    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        """The tensor's values in `dtype`. It may be shared or mapped: do not write to it."""

    def entry(self, name: str, index: int) -> Tensor:
        """One entry of a tensor's first axis, such as an expert, in its stored type.

        It may be mapped from the file, so copy what you keep.
        """

    def stack(self, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        """Matrices of one width, one below another."""

    def codes(self, names: Sequence[str]) -> Codes:
        """As `stack`, for matrices that have a `scheme`: their codes as they are stored."""


def spellings(name: str, aliases: Sequence[str] = ()) -> list[str]:
    """What a file may call a tensor, best first. As in transformers, "model." may come or go."""
    return [
        spelt
        for own in (name, *aliases)
        for spelt in (own, own[6:] if own.startswith("model.") else f"model.{own}")
    ]


def skipped(*prefixes: str) -> dict[str, Stored]:
    """Entries for tensors that a checkpoint may hold, and that the model knowingly leaves out."""
    return {f"{prefix}*": Stored(shape=(), optional=True) for prefix in prefixes}


def stored_elements(layout: Layout) -> int:
    required = (stored for stored in layout.values() if not stored.optional)
    return sum(math.prod(stored.shape) * stored.parameters_per_element for stored in required)


def matrix(outputs: int, inputs: int, storage: Storage = "float") -> Stored:
    """A matrix [outputs, inputs], drawn so that its outputs are as large as its inputs."""
    return Stored(shape=(outputs, inputs), std=inputs**-0.5, storage=storage)


def scale(width: int) -> Stored:
    """A norm's weight. Drawn well away from 1, where dropping it would go unseen."""
    return Stored(shape=(width,), mean=1.0, std=0.3)
