"""The reference's own dequantiser: transformers' is wrong where an edge block is partial."""

import torch
from torch import Tensor


def scaled_blocks(values: Tensor, scales: Tensor, block: list[int], first_row: int = 0) -> Tensor:
    """Element (i, j) of a matrix times the scale of the block that it lies in."""
    block_of_row = torch.arange(first_row, first_row + values.shape[0]) // block[0]
    by_row = (
        scales[block_of_row].float() if scales.dtype.itemsize > 1 else _e8m0(scales)[block_of_row]
    )
    return values.float() * by_row.repeat_interleave(block[1], dim=1)[:, : values.shape[1]]


def _e8m0(scales: Tensor) -> Tensor:
    return torch.exp2(scales.view(torch.uint8).float() - 127)


def unpacked_fp4(packed: Tensor) -> Tensor:
    """E2M1: a sign, two exponent bits biased by 1, and one of mantissa. The low nibble is first."""
    code = torch.arange(16)
    sign, exponent, mantissa = code >> 3, (code >> 1) & 3, code & 1
    magnitude = torch.where(exponent == 0, mantissa / 2, (1 + mantissa / 2) * 2.0 ** (exponent - 1))
    both = packed.view(torch.uint8)
    nibbles = torch.stack([both & 15, both >> 4], dim=-1).flatten().int()
    return ((1 - 2 * sign) * magnitude).index_select(0, nibbles).view(len(packed), -1)


def through_int8(rows: Tensor, shards: int = 1) -> Tensor:
    """Each row after a round trip through INT8, in which its largest magnitude is 127.

    With `shards`, each of so many equal runs of a row has a scale of its own.
    """
    runs = torch.unflatten(rows, -1, (shards, -1))
    step = runs.abs().amax(-1, keepdim=True) / 127
    return torch.where(step == 0, 0.0, torch.round(runs / step) * step).flatten(-2)
