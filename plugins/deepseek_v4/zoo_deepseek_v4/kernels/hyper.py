"""Hyper-connections: the residual is several streams, side by side in each token's row.

A token's mixes are, before their squashing: a read weight for each stream, then a write weight for
each, then the matrix that mixes the streams with each other.
"""

import pypto
from pypto import DT_FP32, DYNAMIC

from zoo_core.ops.activations import sigmoid
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Index,
    Tile,
    columns_of,
    rows_of,
    set_vector_tile,
    tuned,
)
from zoo_core.plugin import Kernel
from zoo_deepseek_v4.config import DeepseekV4Config

_TILE_ELEMENTS = 4096  # each output keeps a tile of every stream alive


def _column(matrix: Tile, row: Index, column: Index) -> Tile:
    return columns_of(matrix, row, VECTOR_ROWS, column, 1)


def hyper_mixes(config: DeepseekV4Config, count: int) -> Kernel:
    """(streams @ fn.T, streams, scale, base) -> the mixes. The norm commutes with the product."""
    width, eps = config.hc_mult * config.hidden_size, config.rms_norm_eps

    @pypto.frontend.jit(**tuned())
    def hyper_mixes(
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

    return hyper_mixes


def hyper_read(config: DeepseekV4Config, count: int) -> Kernel:
    """(streams, mixes) -> the one row that a block, or the head, takes as input."""
    streams_count, width, eps = config.hc_mult, config.hidden_size, config.hc_eps

    def collapsed(streams: Tile, mixes: Tile, row: Index) -> Tile:
        terms = [
            columns_of(streams, row, VECTOR_ROWS, stream * width, width)
            * (sigmoid(_column(mixes, row, stream)) + eps)
            for stream in range(streams_count)
        ]
        return sum(terms[1:], terms[0])

    @pypto.frontend.jit(**tuned())
    def hyper_read(
        streams: pypto.Tensor([DYNAMIC, streams_count * width], DT_FP32),
        mixes: pypto.Tensor([DYNAMIC, count], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
    ):
        for row in pypto.loop(0, streams.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, width], _TILE_ELEMENTS)
            out[row:, 0:] = collapsed(streams, mixes, row)

    return hyper_read


def sinkhorn(config: DeepseekV4Config) -> Kernel:
    """(mixes, as rows of one entry a stream) -> the mixing matrix, made doubly stochastic."""
    count, rounds, eps = config.hc_mult, config.hc_sinkhorn_iters, config.hc_eps

    def balanced(logits: Tile) -> Tile:
        weights = pypto.exp(logits - pypto.amax(logits, -1, keepdim=True))
        matrix = weights / pypto.sum(weights, -1, keepdim=True) + eps
        for axis in [1, *[2, 1] * (rounds - 1)]:
            matrix = matrix / (pypto.sum(matrix, axis, keepdim=True) + eps)
        return matrix

    @pypto.frontend.jit(**tuned())
    def sinkhorn(
        mixes: pypto.Tensor([DYNAMIC, 2 + count, count], DT_FP32),
        out: pypto.Tensor([DYNAMIC, count, count], DT_FP32),
    ):
        for row in pypto.loop(0, mixes.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, count, count])
            out[row:, 0:, 0:] = balanced(
                pypto.view(mixes, [VECTOR_ROWS, count, count], [row, 2, 0])
            )

    return sinkhorn


def hyper_write(config: DeepseekV4Config) -> Kernel:
    """(a block's output, streams, mixes, mixing matrix) -> the streams after the block."""
    count, width = config.hc_mult, config.hidden_size

    @pypto.frontend.jit(**tuned())
    def hyper_write(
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

    return hyper_write
