"""Views, writes and padding.

A value is held as a torch tensor of its valid shape alone, so a ragged tile costs only its real
rows. Padding exists once something reads it, and is then poison.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from zoo_core.platforms.base import poison

Shape = tuple[int, ...]


class KernelFault(Exception):
    """The kernel did something that would go wrong on the card."""


def blank(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.full(tuple(shape), poison(dtype), dtype=dtype)


def fit(tensor: Tensor, shape: Sequence[int], fill: float | None = None) -> Tensor:
    """Crop or pad to `shape`."""
    if tensor.shape == shape:
        return tensor
    common = tuple(slice(min(have, want)) for have, want in zip(tensor.shape, shape, strict=True))
    cropped = tensor[common]
    if cropped.shape == tuple(shape):
        return cropped
    value = poison(tensor.dtype) if fill is None else fill
    padded = torch.full(tuple(shape), value, dtype=tensor.dtype)
    padded[common] = cropped
    return padded


def _region(tensor: Tensor, offsets: Shape, shape: Sequence[int]) -> Tensor | None:
    strides, start = tensor.stride(), int(tensor.storage_offset())
    for offset, size, limit, stride in zip(offsets, shape, tensor.shape, strides, strict=True):
        if offset < 0 or offset + size > limit:
            return None
        start += offset * stride
    return tensor.as_strided(shape, strides, start)


def view(source: Tensor, offsets: Shape, valid: Shape, declared: Shape) -> Tensor:
    if min(valid) <= 0:
        return source.new_empty([max(size, 0) for size in valid])
    if (region := _region(source, offsets, valid)) is not None:
        return region
    whole = [have if size < 0 else size for have, size in zip(source.shape, declared, strict=True)]
    if (region := _region(fit(source, whole), offsets, valid)) is not None:
        return region
    raise KernelFault(f"reads {list(valid)} at {list(offsets)}, outside a tensor of {whole}")


def write(target: Tensor, offsets: Shape, value: Tensor, accumulate: bool = False) -> None:
    if not value.numel():
        return
    region = _region(target, offsets, value.shape)
    if region is None:
        raise KernelFault(
            f"writes {list(value.shape)} at {list(offsets)}, "
            f"outside a tensor of {list(target.shape)}"
        )
    if accumulate:
        region += value
    elif not region.is_set_to(value):
        region.copy_(value)


def assemble(declared: Shape, *pieces: tuple[Shape, Tensor]) -> Tensor:
    """A new tensor, valid as far as its pieces reach."""
    filled = [(offsets, piece) for offsets, piece in pieces if piece.numel()] or [pieces[0]]
    if len(filled) == 1 and not any(filled[0][0]):
        return filled[0][1]
    reach = [
        max(offsets[axis] + piece.shape[axis] for offsets, piece in filled)
        for axis in range(len(declared))
    ]
    shape = [far if size < 0 else min(far, size) for far, size in zip(reach, declared, strict=True)]
    result = blank(shape, filled[0][1].dtype)
    for offsets, piece in filled:
        write(result, offsets, piece)
    return result


def reshape(source: Tensor, declared: Shape, new: Shape, valid: Shape) -> Tensor:
    """Reshape acts on the whole tile, so padding moves with the data."""
    only_rows_ragged = source.shape[1:] == declared[1:] and valid[1:] == new[1:]
    if -1 in declared or (only_rows_ragged and source.numel() == torch.Size(valid).numel()):
        return source.reshape(valid)
    return fit(fit(source, declared).reshape(new), valid)


class Widened:
    """The FP32 copy of the weights that a matmul used last, which an inner loop uses again."""

    def __init__(self) -> None:
        self._source, self._copy = torch.empty(0), torch.empty(0)

    def __call__(self, weights: Tensor) -> Tensor:
        if not weights.is_set_to(self._source):
            self._source = weights
            self._copy.resize_(weights.shape).copy_(weights)
        return self._copy


def scalar(tensor: Tensor | np.ndarray, *index: int) -> int:
    if min(index) >= 0:
        with suppress(IndexError):
            return int(tensor[index])
    raise KernelFault(f"reads the scalar at {list(index)}, outside {list(tensor.shape)}")
