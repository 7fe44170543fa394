"""Hyper-connections: the residual is several streams, side by side in each token's row.

A token's mixes are, before their squashing: a read weight for each stream, then a write weight for
each, then the matrix that mixes the streams with each other.
"""

import pypto
from pypto import DT_FP32, DYNAMIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.activations import sigmoid
from zoo_core.ops.tiles import VECTOR_ROWS, Index, Tile, columns_of, rows_of, set_vector_tile
from zoo_deepseek_v4.config import DeepseekV4Config

_TILE_ELEMENTS = 4096  # each output keeps a tile of every stream alive
_SINKHORN_ROWS = 4  # each token's matrix takes instructions of its own


def _column(matrix: Tile, row: Index, column: Index) -> Tile:
    return columns_of(matrix, row, VECTOR_ROWS, column, 1)


@op
def hyper_mixes(config: DeepseekV4Config, count: int) -> Op:
    """streams @ fn.T [tokens, count], streams, scale and base [1, count] -> mixes [tokens, count].

    The streams' RMSNorm commutes with the product, so it is applied here.
    """
    width, eps = config.hc_mult * config.hidden_size, config.rms_norm_eps

    def emit(
        product: pypto.Tensor([DYNAMIC, count], DT_FP32),
        streams: pypto.Tensor([DYNAMIC, width], DT_FP32),
        scale: pypto.Tensor([1, count], DT_FP32),
        base: pypto.Tensor([1, count], DT_FP32),
        out: pypto.Tensor([DYNAMIC, count], DT_FP32),
    ):
        for row in pypto.loop(0, streams.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, width])
            x = rows_of(streams, row, VECTOR_ROWS)
            squares = pypto.sum(x * x, -1, keepdim=True)
            set_vector_tile([VECTOR_ROWS, count])
            size = pypto.sqrt(squares * (1.0 / width) + eps)
            out[row:, 0:] = rows_of(product, row, VECTOR_ROWS) / size * scale + base

    def naive(a: Arguments) -> None:
        a.out[:] = a.product / (a.streams.square().mean(1, True) + eps).sqrt() * a.scale + a.base

    return Op(emit, naive)


@op
def hyper_read(config: DeepseekV4Config, count: int) -> Op:
    """Streams [tokens, hc_mult * width], mixes [tokens, count] -> one row [tokens, width]."""
    streams_count, width, eps = config.hc_mult, config.hidden_size, config.hc_eps

    def collapsed(streams: Tile, mixes: Tile, row: Index) -> Tile:
        terms = [
            columns_of(streams, row, VECTOR_ROWS, stream * width, width)
            * (sigmoid(_column(mixes, row, stream)) + eps)
            for stream in range(streams_count)
        ]
        return sum(terms[1:], terms[0])

    def emit(
        streams: pypto.Tensor([DYNAMIC, streams_count * width], DT_FP32),
        mixes: pypto.Tensor([DYNAMIC, count], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
    ):
        for row in pypto.loop(0, streams.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, width], _TILE_ELEMENTS)
            out[row:, 0:] = collapsed(streams, mixes, row)

    def naive(a: Arguments) -> None:
        weights = a.mixes[:, None, :streams_count].sigmoid() + eps
        a.out[:] = (weights @ a.streams.view(-1, streams_count, width))[:, 0]

    return Op(emit, naive)


@op
def sinkhorn(config: DeepseekV4Config) -> Op:
    """Mixes [tokens, 2 + count, count] -> the doubly stochastic matrix [tokens, count, count]."""
    count, rounds, eps = config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps

    def balanced(logits: Tile) -> Tile:
        weights = pypto.exp(logits - pypto.amax(logits, -1, keepdim=True))
        matrix = weights / pypto.sum(weights, -1, keepdim=True) + eps
        for axis in [1, *[2, 1] * (rounds - 1)]:
            matrix = matrix / (pypto.sum(matrix, axis, keepdim=True) + eps)
        return matrix

    def emit(
        mixes: pypto.Tensor([DYNAMIC, 2 + count, count], DT_FP32),
        out: pypto.Tensor([DYNAMIC, count, count], DT_FP32),
    ):
        shape = [_SINKHORN_ROWS, count, count]
        for row in pypto.loop(0, mixes.shape[0], _SINKHORN_ROWS):
            set_vector_tile(shape)
            out[row:, 0:, 0:] = balanced(pypto.view(mixes, shape, [row, 2, 0]))

    def naive(a: Arguments) -> None:
        a.out[:] = a.mixes[:, 2:].softmax(-1) + eps
        for done in range(rounds):
            if done:
                a.out /= a.out.sum(2, True) + eps
            a.out /= a.out.sum(1, True) + eps

    return Op(emit, naive)


@op
def hyper_write(config: DeepseekV4Config) -> Op:
    """A block's output [tokens, width], streams, mixes, mixing matrix -> the new streams."""
    count, width = config.hc_mult, config.hidden_size

    def emit(
        branch: pypto.Tensor([DYNAMIC, width], DT_FP32),
        streams: pypto.Tensor([DYNAMIC, count * width], DT_FP32),
        mixes: pypto.Tensor([DYNAMIC, (2 + count) * count], DT_FP32),
        matrix: pypto.Tensor([DYNAMIC, count * count], DT_FP32),
        out: pypto.Tensor([DYNAMIC, count * width], DT_FP32),
    ):
        for row in pypto.loop(0, streams.shape[0], VECTOR_ROWS):
            for target in pypto.loop(count):
                set_vector_tile([VECTOR_ROWS, width], _TILE_ELEMENTS)
                gain = sigmoid(_column(mixes, row, target + count)) * 2.0
                total = rows_of(branch, row, VECTOR_ROWS) * gain
                for source in range(count):
                    stream = columns_of(streams, row, VECTOR_ROWS, source * width, width)
                    total = total + stream * _column(matrix, row, target + source * count)
                out[row:, target * width :] = total

    def naive(a: Arguments) -> None:
        written = 2 * a.mixes[:, count : 2 * count, None].sigmoid() * a.branch[:, None]
        mixed = a.matrix.view(-1, count, count).mT @ a.streams.view(-1, count, width)
        a.out[:] = (written + mixed).flatten(1)

    return Op(emit, naive)
