"""Views, writes and padding.

A value is held as a torch tensor of its valid shape alone, so a ragged tile costs only its real
rows. Padding exists once something reads it, and is then poison.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo_ascend.platform import poison

Shape = tuple[int, ...]

_STAY_INSIDE = "Check the loop's bounds and the offsets, and give the last tile a valid_shape."


class KernelFault(Exception):
    """The kernel did something that would go wrong on the card."""

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        super().__init__(problem)
        self.remedy = remedy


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
    for offset, size, limit, stride in zip(offsets, shape, tensor.shape, strides):  # noqa: B905  (hot)
        if offset < 0 or offset + size > limit:
            return None
        start += offset * stride
    return tensor.as_strided(shape, strides, start)


def regions(tensor: Tensor, offsets: Shape, shape: Shape, steps: Shape) -> Tensor:
    """A stack of `shape[0]` views, each `steps` on from the last."""
    if min(shape) <= 0:
        return tensor.new_empty([max(size, 0) for size in shape])
    strides, start, apart, last = tensor.stride(), tensor.storage_offset(), 0, shape[0] - 1
    for at, size, limit, stride, step in zip(offsets, shape[1:], tensor.shape, strides, steps):  # noqa: B905
        if at < 0 or at + last * step + size > limit:
            raise KernelFault("a merged iteration reaches outside a tensor")
        start += at * stride
        apart += step * stride
    return tensor.as_strided(shape, (apart, *strides), start)


def view(source: Tensor, offsets: Shape, valid: Shape, declared: Shape) -> Tensor:
    if min(valid) <= 0:
        return source.new_empty([max(size, 0) for size in valid])
    if (region := _region(source, offsets, valid)) is not None:
        return region
    whole = [have if size < 0 else size for have, size in zip(source.shape, declared, strict=True)]
    if (region := _region(fit(source, whole), offsets, valid)) is not None:
        return region
    problem = f"reads {list(valid)} at {list(offsets)}, outside a tensor of {whole}"
    raise KernelFault(problem, _STAY_INSIDE)


def overfull(valid: Shape, declared: Shape) -> KernelFault:
    problem = f"the valid shape {list(valid)} is larger than its tile of {list(declared)}"
    return KernelFault(problem, "Limit each valid size to the tile's, with pypto.min.")


def seen_as(memory: Tensor, shape: Shape) -> Tensor:
    """A slot is only an address, so a body may see its elements in another shape."""
    return memory.view(shape) if memory.shape != shape and memory.numel() == prod(shape) else memory


def destination(memory: Tensor, shape: Shape, valid: Shape) -> Tensor:
    """An argument, as the tensor of `shape` that is moved into it sees it."""
    same_rows = memory.dim() == len(shape) and memory.shape[1:] == shape[1:]
    if same_rows or memory.shape == valid:
        return memory
    for whole in (shape, valid):
        if memory.numel() == prod(whole):
            return memory.view(whole)
    raise KernelFault(
        f"moves a tensor of {list(shape)} into one of {list(memory.shape)}",
        "`out[:] = y` replaces all of out. To write a part, give offsets: `out[row:, 0:] = y`.",
    )


def write(target: Tensor, offsets: Shape, value: Tensor, accumulate: bool = False) -> Tensor | None:
    """Returns the part of `target` that it wrote."""
    if not value.numel():
        return None
    whole = value.shape == target.shape and not any(offsets)
    region = target if whole else _region(target, offsets, value.shape)
    if region is None:
        raise KernelFault(
            f"writes {list(value.shape)} at {list(offsets)}, "
            f"outside a tensor of {list(target.shape)}",
            _STAY_INSIDE,
        )
    if accumulate:
        region += value
    elif region is not value:
        region.copy_(value)
    return region


def assemble(declared: Shape, *pieces: tuple[Shape, Tensor | None]) -> Tensor:
    """A new tensor, valid as far as its pieces reach. Any but the first may be None, if empty."""
    filled: Any = [piece for piece in pieces if piece[1] is not None and piece[1].numel()]
    filled = filled or [pieces[0]]
    if len(filled) == 1 and not any(filled[0][0]):
        only: Tensor = filled[0][1]
        return only
    reach = [
        max(offsets[axis] + piece.shape[axis] for offsets, piece in filled)
        for axis in range(len(declared))
    ]
    shape = [far if size < 0 else min(far, size) for far, size in zip(reach, declared, strict=True)]
    result = blank(shape, filled[0][1].dtype)
    for offsets, piece in filled:
        write(result, offsets, piece)
    return result


def concatenate(axis: int, declared: Shape, *pieces: tuple[Shape, Tensor | None]) -> Tensor:
    """`assemble`, quicker where pieces whose other offsets are all 0 turn out to abut."""
    tiles, end, abut = [], 0, True
    for offsets, tile in pieces:
        if tile is not None:
            abut &= offsets[axis] == end
            tiles.append(tile)
            end += tile.shape[axis]
    if abut and not 0 <= declared[axis] < end:
        try:
            return torch.cat(tiles, axis) if len(tiles) > 1 else tiles[0]
        except RuntimeError:  # they differ on another axis
            pass
    return assemble(declared, *pieces)


def reshape(source: Tensor, declared: Shape, new: Shape, valid: Shape) -> Tensor:
    """Reshape acts on the whole tile, so padding moves with the data."""
    only_rows_ragged = source.shape[1:] == declared[1:] and valid[1:] == new[1:]
    if -1 in declared or (only_rows_ragged and source.numel() == torch.Size(valid).numel()):
        return source.reshape(valid)
    return fit(fit(source, declared).reshape(new), valid)


def scalar(tensor: Tensor | np.ndarray, *index: int) -> int:
    try:
        if min(index) >= 0:
            return int(tensor[index])
    except IndexError:
        pass
    problem = f"reads the scalar at {list(index)}, outside {list(tensor.shape)}"
    raise KernelFault(problem, "Check the loop's bounds against the table's shape.")
