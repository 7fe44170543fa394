"""A causal convolution of each channel by itself, then SiLU."""

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.activations import silu
from zoo_core.ops.tiles import Index, Tile, set_vector_tile, tuned, whole_rows, with_rows
from zoo_core.plugin import Kernel

_TILE_ELEMENTS = 4096  # each tap keeps a tile alive


def short_convolution(width: int, taps: int) -> Kernel:
    """(x, weights with a row a tap, history, tiles, out).

    A tile is its first row, its number of rows, and the history's row for the inputs before it:
    or -1, if those are the rows above it in x.
    """
    lag = taps - 1

    def convolved(
        earlier: Tile, x: Tile, weights: Tile, row: Index, count: Index, rows: int
    ) -> Tile:
        shape = [rows, width]
        set_vector_tile(shape, _TILE_ELEMENTS)
        own = pypto.view(x, shape, [row, 0], valid_shape=[count, width])
        # Padded, since lowering misjudges a ragged view that starts inside a tile; and copied by
        # an op, since it would not tile a plain copy.
        window = pypto.tensor([lag + rows, width], DT_FP32, "window")
        window[0:lag, 0:] = earlier + 0.0
        window[lag : lag + rows, 0:] = with_rows(pypto.fillpad(own), rows)
        terms = [whole_rows(window, tap, rows) * whole_rows(weights, tap, 1) for tap in range(lag)]
        return silu(own * whole_rows(weights, lag, 1) + with_rows(sum(terms[1:], terms[0]), count))

    @pypto.frontend.jit(**tuned())
    def short_convolution(
        x: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weights: pypto.Tensor([taps, width], DT_FP32),
        history: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tiles: pypto.Tensor([DYNAMIC, 3], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for tile in pypto.loop(tiles.shape[0]):
            row = tiles[tile, 0]
            if tiles[tile, 2] >= 0:
                earlier = whole_rows(history, tiles[tile, 2], lag)
            else:
                earlier = whole_rows(x, row - lag, lag)
            out[row:, 0:] = convolved(earlier, x, weights, row, tiles[tile, 1], tile_rows)

    return short_convolution
