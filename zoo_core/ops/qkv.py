"""From the QKV projection to attention's inputs: per-head norms, RoPE and the cache write."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.graph.call import Kernel
from zoo_core.ops.kv_cache import write_rows
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import rotate
from zoo_core.ops.tiles import (
    Index,
    Tile,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    tuned,
)

_TILE_ELEMENTS = 4096  # the rotation keeps more tiles alive than most ops


def _heads(qkv: Tile, row: Index, rows: int, first: int, count: int) -> Tile:
    shape = [rows, count, qkv.shape[-1]]
    set_vector_tile(shape, _TILE_ELEMENTS)
    return pypto.view(qkv, shape, [row, first, 0])


def _positioned(x: Tile, angles: Tile, weight: Tile, eps: float | None) -> Tile:
    return rotate(x if eps is None else rms_normalize(x, eps) * weight, angles)


def _flatten_heads(x: Tile, valid_rows: Index) -> Tile:
    rows, heads, dim = x.shape
    return pypto.reshape(x, [rows, heads * dim], valid_shape=[valid_rows, heads * dim])


def rope_and_cache(
    heads: int,
    kv_heads: int,
    head_dim: int,
    rope_dim: int,
    norm_eps: float | None,
    dtype: torch.dtype,
) -> Kernel:
    """(qkv, norm weights, `rope_angles`, slots, key cache, value cache) -> the queries.

    The norm weights have a row for each query head and then each key head, because an op can
    broadcast along only one axis. With no `norm_eps` there is no norm, and they are not used.
    """
    element = pypto_dtype(dtype)
    query_rows = max(1, 2 * _TILE_ELEMENTS // (heads * head_dim))

    @pypto.frontend.jit(**tuned())
    def rope_and_cache(
        qkv: pypto.Tensor([DYNAMIC, heads + 2 * kv_heads, head_dim], DT_FP32),
        norm_weights: pypto.Tensor([1, heads + kv_heads, head_dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32),
        slots: pypto.Tensor([1, DYNAMIC], DT_INT32),
        key_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        value_cache: pypto.Tensor([DYNAMIC, kv_heads * head_dim], element),
        queries: pypto.Tensor([DYNAMIC, heads, head_dim], element),
        tile_rows: int,
    ):
        for row in pypto.loop(0, qkv.shape[0], query_rows):
            pypto.set_pass_options(sg_set_scope=1)  # one task, or the halves pass through memory
            q = _heads(qkv, row, query_rows, 0, heads)
            q = _positioned(q, rows_of(angles, row, query_rows), norm_weights[:, :heads], norm_eps)
            queries[row:, 0:, 0:] = pypto.cast(q, element)
            pypto.set_pass_options(sg_set_scope=-1)
        rows = tile_rows  # tall, since each scatter waits for the one before
        for row in pypto.loop(0, qkv.shape[0], rows):
            valid_rows = (qkv.shape[0] - row).min(rows)
            turn = rows_of(angles, row, rows)
            k = _heads(qkv, row, rows, heads, kv_heads)
            k = _positioned(k, turn, norm_weights[:, heads:], norm_eps)
            write_rows(key_cache, slots, row, _flatten_heads(k, valid_rows))
            v = _heads(qkv, row, rows, heads + kv_heads, kv_heads)
            write_rows(value_cache, slots, row, _flatten_heads(v, valid_rows))

    return rope_and_cache
