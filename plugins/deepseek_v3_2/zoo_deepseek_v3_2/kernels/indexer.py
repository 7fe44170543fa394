"""The lightning indexer's queries and keys. RoPE turns the halves of their first dimensions."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.kv_cache import write_rows
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import rotate
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    pypto_dtype,
    rows_of,
    set_vector_tile,
    tuned,
)
from zoo_core.plugin import Kernel
from zoo_deepseek_v3_2.config import DeepseekV32Config

_LAYER_NORM_EPS = 1e-6


def index_keys(config: DeepseekV32Config, dtype: torch.dtype) -> Kernel:
    """(projected keys, LayerNorm weight and bias, angles, slots, key cache)."""
    element, dim, rope_dim = pypto_dtype(dtype), config.index_head_dim, config.qk_rope_head_dim

    @pypto.frontend.jit(**tuned())
    def index_keys(
        keys: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        bias: pypto.Tensor([1, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        slots: pypto.Tensor([1, DYNAMIC], DT_INT32),
        cache: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for row in pypto.loop(0, keys.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, dim])
            key = rows_of(keys, row, VECTOR_ROWS)
            centred = key - pypto.sum(key, -1, keepdim=True) * (1.0 / dim)
            normed = rms_normalize(centred, _LAYER_NORM_EPS) * weight + bias
            write_rows(cache, slots, row, rotate(normed, rows_of(angles, row, VECTOR_ROWS)))

    return index_keys


def index_queries(config: DeepseekV32Config, dtype: torch.dtype) -> Kernel:
    """(projected queries, angles) -> the queries."""
    element, heads, dim = pypto_dtype(dtype), config.index_n_heads, config.index_head_dim
    rope_dim = config.qk_rope_head_dim

    @pypto.frontend.jit(**tuned())
    def index_queries(
        queries: pypto.Tensor([DYNAMIC, heads, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads, dim], element),
    ):
        for row in pypto.loop(0, queries.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, heads, dim], 4096)
            turned = rotate(rows_of(queries, row, VECTOR_ROWS), rows_of(angles, row, VECTOR_ROWS))
            out[row:, 0:, 0:] = pypto.cast(turned, element)

    return index_queries
