"""Quantised storage: which scales go with a tensor, and its values."""

import torch
from torch import Tensor

from zoo_core.errors import ZooError

FP8 = "F8_E4M3"
PACKED_FP4 = ("I8", "U8")
FP4_BLOCK = (1, 32)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BAND_ROWS = 128
_SCALE_SUFFIXES = (".weight_scale_inv", ".scale")


def scale_names(name: str, fused: bool = False) -> list[str]:
    """`fused` is for a tensor that holds all of a layer's experts."""
    if fused:
        return [f"{name}_scale_inv"]
    return [name.removesuffix(".weight") + suffix for suffix in _SCALE_SUFFIXES]


def scale_grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """Edge blocks can be partial."""
    return tuple(-(-size // edge) for size, edge in zip(shape, block, strict=True))


def require_finite(name: str, values: Tensor) -> None:
    """One bad scale or offset spoils every logit."""
    if not (finite := values.isfinite()).all():
        raise ZooError(f"tensor {name} holds {float(values[~finite][0])}, but it must be finite")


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


def dequantize_fp4(packed: Tensor, scales: Tensor, out: Tensor) -> Tensor:
    """Two values a byte, the even column in the low nibble; bit 3 of each is its sign."""
    nibbles = torch.tensor([*_FP4_MAGNITUDES, *(-value for value in _FP4_MAGNITUDES)])
    byte = torch.arange(256)
    # A byte's two FP32 values as one 64-bit entry, so that one look-up fetches both.
    pairs = torch.stack([nibbles[byte % 16], nibbles[byte // 16]], dim=1).view(torch.int64)[:, 0]
    for first in range(0, len(packed), _BAND_ROWS):
        window = slice(first, first + _BAND_ROWS)
        indices = packed[window].view(torch.uint8).int()
        values = pairs.index_select(0, indices.flatten()).view(torch.float32).view(len(indices), -1)
        factors = scales[window].float().repeat_interleave(FP4_BLOCK[1], dim=1)
        out[window] = values.mul_(factors[:, : values.shape[1]])
    return out
