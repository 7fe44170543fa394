"""A causal convolution of each channel by itself."""

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.activations import ACTIVATIONS, Activation
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import Index, Tile, set_vector_tile, unrolled, whole_rows

_TILE_ELEMENTS = 4096  # each tap keeps a tile alive


@op
def short_convolution(
    width: int, taps: int, bias: bool = False, activation: Activation | None = "silu"
) -> Op:
    """Inputs [any, width], weights [taps, width], any bias, tiles [n, 3], out [tokens, width].

    A tile is its first row in `out`, its number of rows, and the earliest input that it needs.
    """

    def convolved(inputs: Tile, weights: Tile, first: Index, count: Index, rows: int) -> Tile:
        set_vector_tile([rows, width], _TILE_ELEMENTS)
        terms = [
            pypto.view(inputs, [rows, width], [first + tap, 0], valid_shape=[count, width])
            * whole_rows(weights, tap, 1)
            for tap in range(taps)
        ]
        return sum(terms[1:], terms[0])

    def emit(
        inputs: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weights: pypto.Tensor([taps, width], DT_FP32),
        biases: pypto.Tensor([1, width], DT_FP32) if bias else None,
        tiles: pypto.Tensor([DYNAMIC, 3], DT_INT32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tile_rows: int,
    ):
        for tile in unrolled(tiles.shape[0]) if tile_rows == 1 else pypto.loop(tiles.shape[0]):
            result = convolved(inputs, weights, tiles[tile, 2], tiles[tile, 1], tile_rows)
            result = result + biases if bias else result
            out[tiles[tile, 0] :, 0:] = ACTIVATIONS[activation][0](result) if activation else result

    def naive(a: Arguments) -> None:
        for row, count, first in a.tiles.tolist():
            windows = a.inputs[first : first + count + taps - 1].unfold(0, taps, 1)
            result = (windows * a.weights.T).sum(-1) + (a.biases if bias else 0)
            a.out[row : row + count] = ACTIVATIONS[activation][1](result) if activation else result

    return Op(emit, naive)
