"""An RMSNorm on each query and key head, and then RoPE."""

import pypto
import torch
from pypto import DT_FP32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import naive_rotate, rotate
from zoo_core.ops.tiles import (
    one_task,
    pypto_dtype,
    set_vector_tile,
    token_runs,
    whole_rows,
)
from zoo_qwen3.kernels.tiles import QK_TILE_ELEMENTS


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
                    weights = pypto.view(norm, norm.shape, [0, 0, 0])
                    x = rms_normalize(x, eps) * weights
                    if bias:
                        x = x + pypto.view(shift, shift.shape, [0, 0, 0])
                    x = rotate(x, whole_rows(angles, token, count))
                    out[token:, 0:, 0:] = pypto.cast(x, element)

    def naive(a: Arguments) -> None:
        q, k, _ = a.qkv.split([heads, kv_heads, kv_heads], 1)
        for raw, norm, shift, out in (
            (q, a.q_norm, a.q_bias, a.queries),
            (k, a.k_norm, a.k_bias, a.keys),
        ):
            x = functional.rms_norm(raw, [dim], eps=eps) * norm + (shift if bias else 0)
            out[:] = naive_rotate(x, a.angles)

    return Op(emit, naive)
