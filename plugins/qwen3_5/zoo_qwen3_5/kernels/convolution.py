"""A causal convolution of each channel by itself, then SiLU."""

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.activations import silu
from zoo_core.ops.tiles import Index, Tile, set_vector_tile, whole_rows

_TILE_ELEMENTS = 4096  # each tap keeps a tile alive


@op
def short_convolution(width: int, taps: int) -> Op:
    """Inputs [any, width], weights [taps, width], tiles [tiles, 3], out [tokens, width].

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

    def emit(
        inputs: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weights: pypto.Tensor([taps, width], DT_FP32),
        tiles: pypto.Tensor([DYNAMIC, 3], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for tile in pypto.loop(tiles.shape[0]):
            result = convolved(inputs, weights, tiles[tile, 2], tiles[tile, 1], tile_rows)
            out[tiles[tile, 0] :, 0:] = result

    def naive(a: Arguments) -> None:
        for row, count, first in a.tiles.tolist():
            windows = a.inputs[first : first + count + taps - 1].unfold(0, taps, 1)
            a.out[row : row + count] = functional.silu((windows * a.weights.T).sum(-1))

    return Op(emit, naive)
