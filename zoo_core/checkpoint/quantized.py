"""Quantised storage: which scales go with a tensor, and its values."""

import torch
from torch import Tensor

FP8 = "F8_E4M3"
_SCALE_SUFFIXES = (".weight_scale_inv", ".scale")


def scale_names(name: str) -> list[str]:
    return [name.removesuffix(".weight") + suffix for suffix in _SCALE_SUFFIXES]


def scale_grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """Edge blocks can be partial."""
    return tuple(-(-size // edge) for size, edge in zip(shape, block, strict=True))


def dequantize_fp8(codes: Tensor, scales: Tensor, block: tuple[int, int], out: Tensor) -> Tensor:
    """Despite its stored name, `weight_scale_inv`, a scale multiplies."""
    rows, columns = block
    # A table is several times faster than torch's own conversion.
    table = torch.arange(256, dtype=torch.uint8).view(codes.dtype).float()
    for band, band_scales in enumerate(scales.float()):
        window = slice(band * rows, (band + 1) * rows)
        indices = codes[window].view(torch.uint8).int()
        values = table.index_select(0, indices.flatten()).view(indices.shape)
        out[window] = values.mul_(band_scales.repeat_interleave(columns)[: codes.shape[1]])
    return out
