"""The lightning indexer's queries and keys. RoPE rotates the halves of their first dimensions."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.kv_cache import write_rows
from zoo_core.ops.norm import layer_normalize
from zoo_core.ops.rope import ROPE_TILE_ELEMENTS, naive_rotate, rotate
from zoo_core.ops.tiles import VECTOR_ROWS, pypto_dtype, rows_of, set_vector_tile
from zoo_deepseek_v3_2.config import DeepseekV32Config

_EPS = 1e-6  # of the LayerNorm


@op
def index_keys(config: DeepseekV32Config, dtype: torch.dtype) -> Op:
    """Keys [tokens, dim], LayerNorm weight and bias [1, dim], angles, slot mapping, key cache."""
    element, dim, rope_dim = pypto_dtype(dtype), config.index_head_dim, config.qk_rope_head_dim

    def emit(
        keys: pypto.Tensor([DYNAMIC, dim], DT_FP32),
        weight: pypto.Tensor([1, dim], DT_FP32),
        bias: pypto.Tensor([1, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        slots: pypto.Tensor([1, DYNAMIC], DT_INT32),
        cache: pypto.Tensor([DYNAMIC, dim], element),
    ):
        for row in pypto.loop(0, keys.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, dim])
            normed = layer_normalize(rows_of(keys, row, VECTOR_ROWS), _EPS) * weight + bias
            write_rows(cache, slots, row, rotate(normed, rows_of(angles, row, VECTOR_ROWS)))

    def naive(a: Arguments) -> None:
        normed = functional.layer_norm(a.keys, [dim], a.weight[0], a.bias[0], _EPS)
        a.cache[a.slots[0]] = naive_rotate(normed, a.angles).to(dtype)

    return Op(emit, naive)


@op
def index_queries(config: DeepseekV32Config, dtype: torch.dtype) -> Op:
    """Queries [tokens, heads, dim], `rope_angles` -> the rotated queries, in `dtype`."""
    element, heads, dim = pypto_dtype(dtype), config.index_n_heads, config.index_head_dim
    rope_dim = config.qk_rope_head_dim

    def emit(
        queries: pypto.Tensor([DYNAMIC, heads, dim], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 1, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads, dim], element),
    ):
        for row in pypto.loop(0, queries.shape[0], VECTOR_ROWS):
            set_vector_tile([VECTOR_ROWS, heads, dim], ROPE_TILE_ELEMENTS)
            rotated = rotate(rows_of(queries, row, VECTOR_ROWS), rows_of(angles, row, VECTOR_ROWS))
            out[row:, 0:, 0:] = pypto.cast(rotated, element)

    def naive(a: Arguments) -> None:
        a.out[:] = naive_rotate(a.queries, a.angles)

    return Op(emit, naive)
