"""Pool each completed group of tokens into one cached entry."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import ROPE_TILE_ELEMENTS
from zoo_core.ops.tiles import Index, Tile, pypto_dtype, set_vector_tile, whole_rows
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels.rope import naive_rotate_last, rotate_last


def _pooled(parts: list[tuple[Tile, Tile]]) -> Tile:
    """A softmax down the rows of all the (values, gates), for each column by itself."""
    peaks = [pypto.amax(gates, 0, keepdim=True) for _, gates in parts]
    peak = peaks[0] if len(parts) == 1 else pypto.maximum(*peaks)
    weighted = [(values, pypto.exp(gates - peak)) for values, gates in parts]
    sums = [pypto.sum(values * weights, 0, keepdim=True) for values, weights in weighted]
    totals = [pypto.sum(weights, 0, keepdim=True) for _, weights in weighted]
    return sum(sums[1:], sums[0]) / sum(totals[1:], totals[0])


@op
def compress(
    config: DeepseekV4Config, dim: int, ratio: int, overlap: bool, dtype: torch.dtype
) -> Op:
    """Ring [any, 2 * width], entries [n, 3], bias [ratio, width], norm weight, angles, cache.

    An entry is its group's first row in the ring, the previous group's (or -1), and its row in the
    cache. With `overlap`, a token has two halves: one for the next group's entry, one for its own.
    """
    element, eps, rope_dim = pypto_dtype(dtype), config.rms_norm_eps, config.qk_rope_head_dim
    width, shape = dim * (1 + overlap), [ratio, dim]

    def part(ring: Tile, bias: Tile, first: Index, column: int) -> tuple[Tile, Tile]:
        values = pypto.view(ring, shape, [first, column], valid_shape=shape)
        gates = pypto.view(ring, shape, [first, width + column], valid_shape=shape)
        return values, gates + pypto.view(bias, shape, [0, column])

    def pooled(ring: Tile, bias: Tile, own: Index, previous: Index) -> Tile:
        # A reduction down the rows wants them all in one tile.
        pypto.set_vec_tile_shapes(ratio, min(512, max(16, ROPE_TILE_ELEMENTS // ratio)))
        if overlap and pypto.cond(previous >= 0):
            return _pooled([part(ring, bias, previous, 0), part(ring, bias, own, dim)])
        return _pooled([part(ring, bias, own, width - dim)])

    def emit(
        ring: pypto.Tensor([DYNAMIC, 2 * width], DT_FP32),
        entries: pypto.Tensor([DYNAMIC, 3], DT_INT32),
        bias: pypto.Tensor([ratio, width], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        cache: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for entry in pypto.loop(entries.shape[0]):
            x = pooled(ring, bias, entries[entry, 0], entries[entry, 1])
            set_vector_tile([1, dim])
            x = rotate_last(rms_normalize(x, eps) * weight, whole_rows(angles, entry, 1))
            cache[entries[entry, 2] :, 0:] = pypto.cast(x, element)

    def naive(a: Arguments) -> None:
        for (own, previous, slot), angles in zip(a.entries.tolist(), a.angles, strict=True):
            parts = [(own, width - dim), (previous, 0)][: 1 + (overlap and previous >= 0)]
            values = torch.cat([a.ring[r : r + ratio, c : c + dim] for r, c in parts])
            gates = [(a.ring[r : r + ratio, width:] + a.bias)[:, c : c + dim] for r, c in parts]
            x = (values * torch.cat(gates).softmax(0)).sum(0)
            a.cache[slot] = naive_rotate_last(
                functional.rms_norm(x, [dim], a.weight[0], eps), angles
            )

    return Op(emit, naive)
