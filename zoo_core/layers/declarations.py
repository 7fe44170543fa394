"""What a module declares besides kernels and modules. Each has the type that `forward` sees."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar, cast, overload

import torch
from torch import Tensor

from zoo_core.plugin import Cache, Checkpoint, Stored, Tensors

Loaded = TypeVar("Loaded", bound=Tensor | tuple[Tensor, ...])
Declared = TypeVar("Declared")


def joined(*names: str, by: str = ".") -> str:
    return by.join(filter(None, names))


@dataclass(frozen=True)
class Weight(ABC):
    """Stored tensors, and a way to load them."""

    stored: Stored | Mapping[str, Stored]

    def layout(self, prefix: str, attribute: str) -> dict[str, Stored]:
        stored = {attribute: self.stored} if isinstance(self.stored, Stored) else self.stored
        return {joined(prefix, name): tensor for name, tensor in stored.items()}

    @abstractmethod
    def load(self, checkpoint: Checkpoint, prefix: str, attribute: str, key: str) -> Tensors:
        """The loaded tensors, under names that start with `key`."""

    @abstractmethod
    def among(self, weights: Tensors, key: str) -> Any:
        """What `forward` sees, out of all that the layer loaded."""


@dataclass(frozen=True)
class _PreparedWeight(Weight):
    dtype: torch.dtype
    prepare: Callable[..., Tensor | tuple[Tensor, ...]]
    fallback: str | None

    def load(self, checkpoint: Checkpoint, prefix: str, attribute: str, key: str) -> Tensors:
        names = [*self.layout(prefix, attribute)]
        if self.fallback:
            names = [name if name in checkpoint else self.fallback for name in names]
        value = self.prepare(*(checkpoint.read(name, self.dtype) for name in names))
        if isinstance(value, Tensor):
            return {key: value}
        return {f"{key}.{number}": tensor for number, tensor in enumerate(value)}

    def among(self, weights: Tensors, key: str) -> Any:
        parts: list[Tensor] = []
        while (name := f"{key}.{len(parts)}") in weights:
            parts.append(weights[name])
        return tuple(parts) or weights[key]


def _vector_as_row(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor


@overload
def weight(
    stored: Stored | Mapping[str, Stored], dtype: torch.dtype = ..., *, fallback: str | None = ...
) -> Tensor: ...
@overload
def weight(
    stored: Stored | Mapping[str, Stored],
    dtype: torch.dtype = ...,
    prepare: Callable[..., Loaded] = ...,
    *,
    fallback: str | None = ...,
) -> Loaded: ...
def weight(
    stored: Stored | Mapping[str, Stored],
    dtype: torch.dtype = torch.float32,
    prepare: Callable[..., Any] = _vector_as_row,
    *,
    fallback: str | None = None,
) -> Any:
    """Declare a weight. In `forward`, the attribute is the loaded tensor.

    `stored` is the checkpoint's tensor of the attribute's name, or any number of tensors by their
    names within the module. They are read in `dtype` and passed to `prepare`, which returns what
    the kernels take: a tensor, or a tuple of them. By default a vector becomes a row [1, width].
    `fallback` is the full name of a tensor to read if the checkpoint lacks an optional one.
    """
    return _PreparedWeight(stored, dtype, prepare, fallback)


def cache(
    width: int, dtype: torch.dtype, tokens_per_row: int = 1, rows_per_sequence: int | None = None
) -> Tensor:
    """Declare a `Cache`. In `forward`, the attribute is its matrix."""
    return cast(Tensor, Cache(width, dtype, tokens_per_row, rows_per_sequence))


@dataclass(frozen=True)
class IfStored:
    name: str
    declared: object
    otherwise: object


@overload
def if_stored(name: str, declared: Declared) -> Declared | None: ...
@overload
def if_stored(name: str, declared: Declared, otherwise: Declared) -> Declared: ...
def if_stored(name: str, declared: object, otherwise: object = None) -> Any:
    """Declare a weight or a kernel for checkpoints that store the bias `name`, and no others.

    Tools that quantise to INT8 may add a bias beside any weight, such as "q_norm.bias" beside
    "q_norm.weight". For a checkpoint without it, the attribute is `otherwise`.
    """
    return IfStored(name, declared, otherwise)
