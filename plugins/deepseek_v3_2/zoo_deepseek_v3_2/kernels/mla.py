"""Multi-head latent attention. The cache holds one row a token: its latent, then its RoPE key."""

import math

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.attention import OnlineSoftmax, is_first, is_last, scores_of
from zoo_core.ops.kv_cache import gather_rows, naive_gather, write_rows
from zoo_core.ops.norm import rms_normalize
from zoo_core.ops.rope import ROPE_TILE_ELEMENTS, naive_rotate, rotate
from zoo_core.ops.selection import attention_tile, padded_count
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    columns_of,
    jit_options,
    join,
    one_task,
    pypto_dtype,
    rows_of,
    set_cube_tile,
    set_vector_tile,
    whole_rows,
    widest_task,
    with_rows,
)
from zoo_deepseek_v3_2.config import DeepseekConfig, DeepseekV32Config

_HEADS_PER_BODY = 8
_LATENT_EPS = 1e-6  # fixed in the model, whatever rms_norm_eps is


@op
def mla_latents(config: DeepseekConfig, dtype: torch.dtype) -> Op:
    """Down projections [tokens, q_rank + kv_rank + rope_dim] -> query latents [tokens, q_rank].

    Between them come the two norms' weights, angles, the slot mapping and the cache to write.
    A model whose queries have no low rank has neither their norm nor their latents.
    """
    element, q_rank = pypto_dtype(dtype), config.q_lora_rank or 0
    kv_rank, rope_dim = config.kv_lora_rank, config.qk_rope_head_dim

    def emit(
        down: pypto.Tensor([DYNAMIC, q_rank + kv_rank + rope_dim], DT_FP32),
        q_norm: pypto.Tensor([1, q_rank], DT_FP32) if q_rank else None,
        kv_norm: pypto.Tensor([1, kv_rank], DT_FP32),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        slots: pypto.Tensor([1, DYNAMIC], DT_INT32),
        cache: pypto.Tensor([DYNAMIC, kv_rank + rope_dim], element),
        q_latent: pypto.Tensor([DYNAMIC, q_rank], element) if q_rank else None,
    ):
        for row in pypto.loop(0, down.shape[0], VECTOR_ROWS):
            if q_rank:
                set_vector_tile([VECTOR_ROWS, q_rank])
                q = rms_normalize(columns_of(down, row, VECTOR_ROWS, 0, q_rank), _LATENT_EPS)
                q_latent[row:, 0:] = pypto.cast(q * q_norm, element)
            set_vector_tile([VECTOR_ROWS, kv_rank])
            kv = rms_normalize(columns_of(down, row, VECTOR_ROWS, q_rank, kv_rank), _LATENT_EPS)
            key = columns_of(down, row, VECTOR_ROWS, q_rank + kv_rank, rope_dim)
            key = rotate(key, rows_of(angles, row, VECTOR_ROWS))
            write_rows(cache, slots, row, join(kv * kv_norm, key))

    def naive(a: Arguments) -> None:
        q, kv, key = a.down.split([q_rank, kv_rank, rope_dim], 1)
        if q_rank:
            a.q_latent[:] = functional.rms_norm(q, [q_rank], a.q_norm[0], _LATENT_EPS)
        kv = functional.rms_norm(kv, [kv_rank], a.kv_norm[0], _LATENT_EPS)
        a.cache[a.slots[0]] = torch.cat([kv, naive_rotate(key, a.angles)], 1).to(dtype)

    return Op(emit, naive)


@op
def mla_queries(config: DeepseekConfig, heads: int, dtype: torch.dtype) -> Op:
    """Queries [tokens, heads * (plain + rope)], key_up, angles -> [tokens, heads * (rank + rope)].

    key_up is the key half of kv_b_proj, transposed. Absorbing it into the query means that the
    cache is never expanded.
    """
    element, kv_rank = pypto_dtype(dtype), config.kv_lora_rank
    plain_dim, rope_dim = config.qk_nope_head_dim, config.qk_rope_head_dim
    query_dim, together = plain_dim + rope_dim, math.gcd(heads, _HEADS_PER_BODY)

    def emit(
        queries: pypto.Tensor([DYNAMIC, heads * query_dim], DT_FP32),
        key_up: pypto.Tensor([heads * kv_rank, plain_dim], element),
        angles: pypto.Tensor([DYNAMIC, 2 * rope_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads * (kv_rank + rope_dim)], element),
        tile_rows: int,
    ):
        for first in pypto.loop(0, heads, together):
            for row in pypto.loop(0, queries.shape[0], tile_rows):
                set_vector_tile([tile_rows, together * query_dim])
                raw = columns_of(queries, row, tile_rows, first * query_dim, together * query_dim)
                rounded, valid = pypto.cast(raw, element), [raw.valid_shape[0], plain_dim]
                for n in range(together):
                    head = first + n
                    source, target = head * query_dim, head * (kv_rank + rope_dim)
                    shape, place = [tile_rows, plain_dim], [0, n * query_dim]
                    plain = pypto.view(rounded, shape, place, valid_shape=valid)
                    set_cube_tile(tile_rows, plain_dim, widest_task(tile_rows, kv_rank), element)
                    weights = whole_rows(key_up, head * kv_rank, kv_rank)
                    out[row:, target:] = pypto.matmul(plain, weights, element, b_trans=True)
                    set_vector_tile([tile_rows, rope_dim], ROPE_TILE_ELEMENTS)
                    with one_task():
                        rotated = columns_of(queries, row, tile_rows, source + plain_dim, rope_dim)
                        rotated = rotate(rotated, rows_of(angles, row, tile_rows))
                        out[row:, target + kv_rank :] = pypto.cast(rotated, element)

    def naive(a: Arguments) -> None:
        plain, rope = a.queries.unflatten(1, (heads, -1)).split([plain_dim, rope_dim], 2)
        key_up = a.key_up.view(heads, kv_rank, -1).float()
        absorbed = torch.einsum("thp,hrp->thr", plain.to(dtype).float(), key_up)
        a.out[:] = torch.cat([absorbed, naive_rotate(rope, a.angles[:, None])], 2).flatten(1)

    return Op(
        emit, naive, jit_options(cube_merge=2, cube_batch=together // 2 or 1, vector_batch=together)
    )


@op
def sparse_attention(config: DeepseekV32Config, heads: int, dtype: torch.dtype) -> Op:
    """Queries [tokens * heads, rank + rope] -> mixed latents [tokens * heads, rank].

    Between them come the cache, the block table, `Step.visible_keys` and the selected positions.
    Only the selected rows of the cache are read. `tile` is the step's `attention_tile`.
    """
    element, kv_rank = pypto_dtype(dtype), config.kv_lora_rank
    width, top_k, scale = kv_rank + config.qk_rope_head_dim, config.index_topk, config.softmax_scale
    context = config.context_limit
    is_one_tile = attention_tile(top_k, context) >= min(top_k, context)

    def emit(
        queries: pypto.Tensor([DYNAMIC, width], element),
        cache: pypto.Tensor([STATIC, width], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        visible: pypto.Tensor([DYNAMIC, 2], DT_INT32),
        selected: pypto.Tensor([DYNAMIC, padded_count(top_k)], DT_INT32),
        out: pypto.Tensor([DYNAMIC, kv_rank], element),
        tile: int,
    ):
        for token in pypto.loop(visible.shape[0]):
            count = visible[token, 1].min(top_k)
            softmax = OnlineSoftmax(heads, kv_rank, heads)
            for block in [0] if is_one_tile else pypto.loop(pypto.ceildiv(count, tile)):
                length = count if is_one_tile else (count - block * tile).min(tile)
                positions = pypto.view(
                    selected, [1, tile], [token, block * tile], valid_shape=[1, tile]
                )
                keys = gather_rows(cache, block_table, visible[token, 0], positions, context)
                keys = with_rows(keys, length)
                scores = scores_of(whole_rows(queries, token * heads, heads), keys, scale)
                values = pypto.view(keys, [tile, kv_rank], [0, 0], valid_shape=[length, kv_rank])
                mix, total = softmax.add(scores, values, is_one_tile or is_first(block))
                if is_one_tile or is_last(block):
                    out[token * heads :, 0:] = pypto.cast(mix / total, element)

    def naive(a: Arguments) -> None:
        for token, (sequence, visible) in enumerate(a.visible.tolist()):
            own, positions = slice(token * heads, (token + 1) * heads), a.selected[token, :top_k]
            keys = naive_gather(a.cache, a.block_table[sequence], positions[:visible])
            a.out[own] = (a.queries[own].float() @ keys.T * scale).softmax(-1) @ keys[:, :kv_rank]

    return Op(emit, naive, jit_options(cube_merge=4, vector_batch=4))
