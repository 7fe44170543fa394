"""From the QKV projection to attention's inputs: per-head norms, RoPE and the cache write."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.kv_cache import write_rows
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import rotate
from zoo_core.ops.tiles import (
    Tile,
    columns_of,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    tuned,
    whole_rows,
)

_TILE_ELEMENTS = 4096  # the rotation keeps more tiles alive than most ops


def _positioned(x: Tile, angles: Tile, weight: Tile, eps: float | None) -> Tile:
    return rotate(x if eps is None else rms_normalize(x, eps) * weight, angles)


def _turn(qkv: Tile, first: int, weights: Tile, angles: Tile, eps: float | None, out: Tile) -> None:
    """A token at a time, since lowering misjudges a ragged tile that it has to split."""
    shape = [1, *out.shape[1:]]
    for row in pypto.loop(qkv.shape[0]):
        set_vector_tile(shape, _TILE_ELEMENTS)
        pypto.set_pass_options(sg_set_scope=1)  # one task, or the halves pass through memory
        x = pypto.view(qkv, shape, [row, first, 0], valid_shape=shape)
        weight = pypto.view(weights, shape, [0, first, 0])
        turned = _positioned(x, whole_rows(angles, row, 1), weight, eps)
        out[row:, 0:, 0:] = pypto.cast(turned, out.dtype)
        pypto.set_pass_options(sg_set_scope=-1)


def turn_heads(
    heads: int, kv_heads: int, dim: int, rope_dim: int, norm_eps: float | None, dtype: torch.dtype
) -> Kernel:
    """(qkv, norm weights, `rope_angles`) -> (queries, keys).

    The norm weights have a row for each query head and then each key head, because an op can
    broadcast along only one axis. With no `norm_eps` there is no norm, and they are not used.
    """
    element = pypto_dtype(dtype)

    @pypto.frontend.jit(**tuned())
    def turn_heads(
        qkv: pypto.Tensor([DYNAMIC, heads + 2 * kv_heads, dim], DT_FP32),
        norm_weights: pypto.Tensor([1, heads + kv_heads, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32),
        queries: pypto.Tensor([DYNAMIC, heads, dim], element),
        keys: pypto.Tensor([DYNAMIC, kv_heads, dim], element),
    ):
        _turn(qkv, 0, norm_weights, angles, norm_eps, queries)
        _turn(qkv, heads, norm_weights, angles, norm_eps, keys)

    return turn_heads


def write_cache(qkv_width: int, width: int, dtype: torch.dtype) -> Kernel:
    """(keys, qkv, slots, key cache, value cache). The values are the last columns of qkv.

    A launch of its own, since flattening a ragged tile's heads does not survive lowering.
    """
    element = pypto_dtype(dtype)

    @pypto.frontend.jit(**tuned())
    def write_cache(
        keys: pypto.Tensor([DYNAMIC, width], element),
        qkv: pypto.Tensor([DYNAMIC, qkv_width], DT_FP32),
        slots: pypto.Tensor([1, DYNAMIC], DT_INT32),
        key_cache: pypto.Tensor([DYNAMIC, width], element),
        value_cache: pypto.Tensor([DYNAMIC, width], element),
        tile_rows: int,
    ):
        for row in pypto.loop(0, keys.shape[0], tile_rows):  # tall: each waits for the one before
            write_rows(key_cache, slots, row, rows_of(keys, row, tile_rows))
            values = columns_of(qkv, row, tile_rows, qkv_width - width, width)
            write_rows(value_cache, slots, row, values)

    return write_cache
