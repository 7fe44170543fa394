"""From the QKV projection to attention's inputs: per-head norms, RoPE and the cache write."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch.nn import functional

from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.kv_cache import write_rows
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import ROPE_TILE_ELEMENTS, naive_rotate, rotate
from zoo_core.ops.tiles import (
    Tile,
    columns_of,
    one_task,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    token_runs,
    whole_rows,
)

__all__ = ["qk_rope", "write_cache"]


@op
def qk_rope(
    heads: int, kv_heads: int, dim: int, rope_dim: int, norm_eps: float | None, dtype: torch.dtype
) -> Op:
    """Split off the queries and keys, with an RMSNorm on each head and then RoPE.

    qkv [tokens, heads + 2 * kv_heads, dim], norm weights [1, heads + kv_heads, dim] and
    `rope_angles` -> queries [tokens, heads, dim] and keys [tokens, kv_heads, dim], in `dtype`.

    With no `norm_eps` it takes no norm weights, and with a `rope_dim` of 0 no angles. The weights
    are repeated for each head, because an op can broadcast along only one axis.
    """
    element, normed = pypto_dtype(dtype), norm_eps is not None

    def part(qkv: Tile, first: int, weights: Tile, angles: Tile, out: Tile, tile_rows: int) -> None:
        for row, count in token_runs(qkv.shape[0], tile_rows):
            shape = [count, *out.shape[1:]]
            set_vector_tile(shape, ROPE_TILE_ELEMENTS)
            with one_task():  # or the halves pass through memory
                x = pypto.view(qkv, shape, [row, first, 0], valid_shape=shape)
                if norm_eps is not None:
                    own = pypto.view(weights, [1, *shape[1:]], [0, first, 0])
                    x = rms_normalize(x, norm_eps) * own
                if rope_dim:
                    x = rotate(x, whole_rows(angles, row, count))
                out[row:, 0:, 0:] = pypto.cast(x, element)

    def emit(
        qkv: pypto.Tensor([DYNAMIC, heads + 2 * kv_heads, dim], DT_FP32),
        norm_weights: pypto.Tensor([1, heads + kv_heads, dim], DT_FP32) if normed else None,
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32) if rope_dim else None,
        queries: pypto.Tensor([DYNAMIC, heads, dim], element),
        keys: pypto.Tensor([DYNAMIC, kv_heads, dim], element),
        tile_rows: int,
    ):
        part(qkv, 0, norm_weights, angles, queries, tile_rows)
        part(qkv, heads, norm_weights, angles, keys, tile_rows)

    def naive(a: Arguments) -> None:
        x = a.qkv[:, : heads + kv_heads]
        x = functional.rms_norm(x, [dim], eps=norm_eps) * a.norm_weights if normed else x
        x = naive_rotate(x, a.angles) if rope_dim else x
        a.queries[:], a.keys[:] = x[:, :heads], x[:, heads:]

    return Op(emit, naive)


@op
def write_cache(qkv_width: int, width: int, dtype: torch.dtype) -> Op:
    """keys [tokens, width], qkv [tokens, qkv_width], slot mapping [1, tokens], the two caches.

    It stores the keys, and the values, which are the last `width` columns of qkv. It is an op of
    its own because flattening a ragged tile's heads does not survive lowering.
    """
    element = pypto_dtype(dtype)

    def emit(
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

    def naive(a: Arguments) -> None:
        a.key_cache[a.slots[0]] = a.keys
        a.value_cache[a.slots[0]] = a.qkv[:, -width:].to(dtype)

    return Op(emit, naive)
