"""Norms and RoPE on queries and keys. RoPE rotates the last dimensions of each head."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import ROPE_TILE_ELEMENTS, naive_rotate, rotate
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Tile,
    join,
    last_axis,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    unrolled,
)


def rotate_last(x: Tile, angles: Tile) -> Tile:
    dim = x.shape[-1]
    plain = dim - angles.shape[-1] // 2
    rotated = rotate(last_axis(x, plain, dim), angles)
    return join(last_axis(x, 0, plain), rotated) if plain else rotated


def naive_rotate_last(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    rope_dim = angles.shape[-1] // 2
    return naive_rotate(x.roll(rope_dim, -1), angles).roll(-rope_dim, -1)


@op
def query_rope(
    heads: int, dim: int, rope_dim: int, norm_eps: float | None, dtype: torch.dtype
) -> Op:
    """Queries [tokens, heads, dim], angles -> them rotated, after any weightless RMSNorm."""
    element = pypto_dtype(dtype)

    def emit(
        queries: pypto.Tensor([DYNAMIC, heads, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads, dim], element),
    ):
        for row in unrolled(queries.shape[0]):
            set_vector_tile([1, heads, dim], ROPE_TILE_ELEMENTS)
            x = rows_of(queries, row, 1)
            if norm_eps is not None:
                x = rms_normalize(x, norm_eps)
            out[row:, 0:, 0:] = pypto.cast(rotate_last(x, rows_of(angles, row, 1)), element)

    def naive(a: Arguments) -> None:
        x = a.queries if norm_eps is None else functional.rms_norm(a.queries, [dim], eps=norm_eps)
        a.out[:] = naive_rotate_last(x, a.angles)

    return Op(emit, naive)


@op
def key_rope(dim: int, rope_dim: int, eps: float, dtype: torch.dtype) -> Op:
    """Rows [tokens, dim], norm weight [1, dim], angles -> rows that are both key and value."""
    element = pypto_dtype(dtype)

    def emit(
        keys: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for row in pypto.loop(0, keys.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, dim], ROPE_TILE_ELEMENTS)
            x = rms_normalize(rows_of(keys, row, VECTOR_ROWS), eps) * weight
            out[row:, 0:] = pypto.cast(rotate_last(x, rows_of(angles, row, VECTOR_ROWS)), element)

    def naive(a: Arguments) -> None:
        a.out[:] = naive_rotate_last(functional.rms_norm(a.keys, [dim], a.weight[0], eps), a.angles)

    return Op(emit, naive)
