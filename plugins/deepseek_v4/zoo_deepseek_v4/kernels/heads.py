"""Norms and RoPE on queries and keys. RoPE turns the last dimensions of each head."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC

from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import rotate
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Tile,
    join,
    last_axis,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    tuned,
)
from zoo_core.plugin import Kernel
from zoo_deepseek_v4.config import DeepseekV4Config

TILE_ELEMENTS = 4096  # the rotation keeps more tiles alive than most ops


def rotate_back(x: Tile, angles: Tile) -> Tile:
    dim = x.shape[-1]
    plain = dim - angles.shape[-1] // 2
    back = rotate(last_axis(x, plain, dim), angles)
    return join(last_axis(x, 0, plain), back) if plain else back


def turned_queries(
    heads: int, dim: int, rope_dim: int, norm_eps: float | None, dtype: torch.dtype
) -> Kernel:
    """(projected queries, angles) -> the queries; with `norm_eps`, after a weightless RMSNorm."""
    element = pypto_dtype(dtype)

    @pypto.frontend.jit(**tuned())
    def turned_queries(
        queries: pypto.Tensor([DYNAMIC, heads, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads, dim], element),
    ):
        for row in pypto.loop(queries.shape[0]):
            set_vector_tile([1, heads, dim], TILE_ELEMENTS)
            x = rows_of(queries, row, 1)
            if norm_eps is not None:
                x = rms_normalize(x, norm_eps)
            out[row:, 0:, 0:] = pypto.cast(rotate_back(x, rows_of(angles, row, 1)), element)

    return turned_queries


def turned_keys(config: DeepseekV4Config, dtype: torch.dtype) -> Kernel:
    """(projected rows, norm weight, angles) -> rows that serve as both key and value."""
    element, dim, eps = pypto_dtype(dtype), config.head_dim, config.rms_norm_eps
    rope_dim = config.qk_rope_head_dim

    @pypto.frontend.jit(**tuned())
    def turned_keys(
        keys: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for row in pypto.loop(0, keys.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, dim], TILE_ELEMENTS)
            x = rms_normalize(rows_of(keys, row, VECTOR_ROWS), eps) * weight
            out[row:, 0:] = pypto.cast(rotate_back(x, rows_of(angles, row, VECTOR_ROWS)), element)

    return turned_keys
