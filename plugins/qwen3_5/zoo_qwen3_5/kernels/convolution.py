"""A causal convolution of each channel by itself, then SiLU."""

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.activations import silu
from zoo_core.ops.tiles import Index, Tile, set_vector_tile, tuned, whole_rows
from zoo_core.plugin import Kernel

_TILE_ELEMENTS = 4096  # each tap keeps a tile alive


def short_convolution(width: int, taps: int) -> Kernel:
    """(inputs, weights with a row a tap, tiles, out).

    A tile is its first row in `out`, its number of rows, and the earliest input that it needs.
    """

    def convolved(inputs: Tile, weights: Tile, first: Index, count: Index, rows: int) -> Tile:
        set_vector_tile([rows, width], _TILE_ELEMENTS)
        terms = [
            pypto.view(inputs, [rows, width], [first + tap, 0], valid_shape=[count, width])
            * whole_rows(weights, tap, 1)
            for tap in range(taps)
        ]
        return silu(sum(terms[1:], terms[0]))

    @pypto.frontend.jit(**tuned())
    def short_convolution(
        inputs: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weights: pypto.Tensor([taps, width], DT_FP32),
        tiles: pypto.Tensor([DYNAMIC, 3], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for tile in pypto.loop(tiles.shape[0]):
            result = convolved(inputs, weights, tiles[tile, 2], tiles[tile, 1], tile_rows)
            out[tiles[tile, 0] :, 0:] = result

    return short_convolution
