"""An RMSNorm on each query and key head, and then RoPE."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.tiles import (
    Tile,
    join,
    last_axis,
    one_task,
    pypto_dtype,
    set_vector_tile,
    token_runs,
    whole_rows,
)
from zoo_qwen3.kernels.tiles import QK_TILE_ELEMENTS


def _normed(x: Tile, weight: Tile, eps: float) -> Tile:
    mean_square = pypto.sum(x * x, -1, keepdim=True) * (1.0 / x.shape[-1])
    return x / pypto.sqrt(mean_square + eps) * weight


def _rotated(x: Tile, angles: Tile) -> Tile:
    """A row of angles is [cos, cos, -sin, sin], so the swapped halves need no change of sign."""
    dim = x.shape[-1]
    swapped = join(last_axis(x, dim // 2, dim), last_axis(x, 0, dim // 2))
    return x * last_axis(angles, 0, dim) + swapped * last_axis(angles, dim, 2 * dim)


@op
def qk_norm_rope(
    heads: int, kv_heads: int, dim: int, eps: float, dtype: torch.dtype, bias: bool = False
) -> Op:
    """Queries [tokens, heads, dim] and keys [tokens, kv_heads, dim], in `dtype`.

    It takes qkv [tokens, heads + 2 * kv_heads, dim], the norms' weights [1, heads, dim] and
    [1, kv_heads, dim], with `bias` their biases, and `rope_angles` [tokens, 1, 2 * dim].
    """
    element = pypto_dtype(dtype)

    def emit(
        qkv: pypto.Tensor([DYNAMIC, heads + 2 * kv_heads, dim], DT_FP32),
        q_norm: pypto.Tensor([1, heads, dim], DT_FP32),
        k_norm: pypto.Tensor([1, kv_heads, dim], DT_FP32),
        q_bias: pypto.Tensor([1, heads, dim], DT_FP32) if bias else None,
        k_bias: pypto.Tensor([1, kv_heads, dim], DT_FP32) if bias else None,
        angles: pypto.Tensor([DYNAMIC, 1, 2 * dim], DT_FP32),
        queries: pypto.Tensor([DYNAMIC, heads, dim], element),
        keys: pypto.Tensor([DYNAMIC, kv_heads, dim], element),
        tile_rows: int,
    ):
        for first_head, norm, shift, out in (
            (0, q_norm, q_bias, queries),
            (heads, k_norm, k_bias, keys),
        ):
            for token, count in token_runs(qkv.shape[0], tile_rows):
                shape = [count, *norm.shape[1:]]
                set_vector_tile(shape, QK_TILE_ELEMENTS)
                with one_task():  # or the halves pass through memory
                    x = pypto.view(qkv, shape, [token, first_head, 0], valid_shape=shape)
                    x = _normed(x, pypto.view(norm, norm.shape, [0, 0, 0]), eps)
                    if bias:
                        x = x + pypto.view(shift, shift.shape, [0, 0, 0])
                    x = _rotated(x, whole_rows(angles, token, count))
                    out[token:, 0:, 0:] = pypto.cast(x, element)

    def naive(a: Arguments) -> None:
        q, k, _ = a.qkv.split([heads, kv_heads, kv_heads], 1)
        cos, sin = a.angles.chunk(2, -1)
        for raw, norm, shift, out in (
            (q, a.q_norm, a.q_bias, a.queries),
            (k, a.k_norm, a.k_bias, a.keys),
        ):
            x = functional.rms_norm(raw, [dim], eps=eps) * norm + (shift if bias else 0)
            out[:] = x * cos + x.roll(dim // 2, -1) * sin

    return Op(emit, naive)
