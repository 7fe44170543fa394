"""Rotary position embeddings: the tables, made at load time, and the rotation."""

from functools import lru_cache

import torch

from zoo_core.ops.tiles import Tile, join, last_axis
from zoo_core.plugin.rope import Rope
from zoo_core.plugin.step import Step

__all__ = [
    "ROPE_TILE_ELEMENTS",
    "inverse_rope_angles",
    "naive_rotate",
    "pairs_to_halves",
    "rope_angles",
    "rope_table",
    "rotate",
]

ROPE_TILE_ELEMENTS = 4096
"""The vector tile for `rotate`, which keeps more tiles alive than most ops."""
_SHORTEST_TABLE = 1024


def rope_table(rope: Rope, step: Step) -> torch.Tensor:
    """[positions, 1, 2 * dim] in FP32, long enough for the step: what `rotate` multiplies by."""
    length = step.derived(
        "rope length", lambda: 1 << (max(step.context, _SHORTEST_TABLE) - 1).bit_length()
    )
    return _table(rope, length, step.device)


def rope_angles(rope: Rope, step: Step) -> torch.Tensor:
    """[tokens, 1, 2 * dim]: each token's row of `rope_table`, looked up once a step."""
    return step.derived(rope, lambda: rope_table(rope, step)[step.positions])


def inverse_rope_angles(rope: Rope, step: Step) -> torch.Tensor:
    """As `rope_angles`, to rotate the other way: the sines' two halves trade places."""

    def make() -> torch.Tensor:
        cos, sin = rope_angles(rope, step).chunk(2, -1)
        return torch.cat([cos, *reversed(sin.chunk(2, -1))], -1)

    return step.derived((rope, "inverse"), make)


@lru_cache(maxsize=8)
def _table(rope: Rope, positions: int, device: torch.device) -> torch.Tensor:
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), rope.frequencies())
    cos, sin = angles.cos() * rope.magnitude, angles.sin() * rope.magnitude
    return torch.cat([cos, cos, -sin, sin], dim=-1).unsqueeze(1).to(device)


def rotate(x: Tile, angles: Tile) -> Tile:
    """Rotate the pairs (i, i + dim/2) of x's first `dim` columns by rows of `rope_angles`."""
    dim, width = angles.shape[-1] // 2, x.shape[-1]
    if dim < width:
        return join(rotate(last_axis(x, 0, dim), angles), last_axis(x, dim, width))
    swapped = join(last_axis(x, dim // 2, dim), last_axis(x, 0, dim // 2))
    return x * last_axis(angles, 0, dim) + swapped * last_axis(angles, dim, 2 * dim)


def naive_rotate(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    """`rotate` in torch, for naive versions."""
    cos, sin = angles.chunk(2, -1)
    first, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat([first * cos + first.roll(cos.shape[-1] // 2, -1) * sin, rest], -1)


def pairs_to_halves(weight: torch.Tensor, axis: int, dim: int) -> torch.Tensor:
    """Put evens first in an axis's last `dim` entries, which makes interleaved RoPE half-split."""
    order = list(range(weight.shape[axis]))
    order[-dim:] = order[-dim::2] + order[-dim + 1 :: 2]
    return weight.index_select(axis, torch.tensor(order, device=weight.device))
