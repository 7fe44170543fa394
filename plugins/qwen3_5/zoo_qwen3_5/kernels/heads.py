"""The delta rule's heads. A token's row holds all its queries, then its keys, then its values."""

from dataclasses import dataclass

import pypto
from torch import Tensor

from zoo_core.ops.tiles import Tile

_L2_EPS = 1e-6  # fixed in the model


@dataclass(frozen=True)
class Heads:
    """Each query and key head serves `group` neighbouring value heads."""

    keys: int
    values: int
    key_dim: int
    value_dim: int

    @property
    def group(self) -> int:
        return self.values // self.keys

    @property
    def key_width(self) -> int:
        return self.keys * self.key_dim

    @property
    def value_width(self) -> int:
        return self.values * self.value_dim

    @property
    def width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def state_rows(self) -> int:
        """A sequence's states are [key_dim, value_dim] each, one below another."""
        return self.values * self.key_dim

    def naive_split(self, qkv: Tensor) -> list[Tensor]:
        """Scaled unit queries, unit keys, and values: each [value heads, tokens, dim]."""
        qk = qkv[:, : 2 * self.key_width].view(len(qkv), -1, self.key_dim)
        unit = qk / (qk.square().sum(-1, True) + _L2_EPS).sqrt()
        q, k = unit.repeat_interleave(self.group, 1).chunk(2, 1)
        v = qkv[:, 2 * self.key_width :].view(len(qkv), -1, self.value_dim)
        return [x.transpose(0, 1) for x in (q * self.key_dim**-0.5, k, v)]


def unit_rows(x: Tile) -> Tile:
    return x / pypto.sqrt(pypto.sum(x * x, -1, keepdim=True) + _L2_EPS)
