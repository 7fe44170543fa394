"""Latent attention over every position. A cached row is a key, and starts with its value."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.attention import (
    KEYS_PER_TILE,
    PREFILL_TOKENS,
    OnlineSoftmax,
    is_first,
    is_last,
    mask_window,
    naive_attention,
    scores_of,
)
from zoo_core.ops.kv_cache import naive_gather, read_pages
from zoo_core.ops.tiles import jit_options, one_task, pypto_dtype, whole_rows
from zoo_core.plugin import PAGE_SIZE
from zoo_deepseek_v3_2.config import DeepseekConfig


def _naive(a: Arguments, heads: int, rank: int, scale: float) -> None:
    queries, out = a.queries.view(-1, heads, a.cache.shape[1]), a.out.view(-1, heads, rank)
    for row, tokens, sequence, start in a.tiles.tolist():
        keys = naive_gather(a.cache, a.block_table[sequence], torch.arange(start + tokens))
        for token, end in enumerate(range(start + 1, start + tokens + 1), row):
            scores = queries[token].float() @ keys[:end].T * scale
            out[token] = naive_attention(scores, keys[:end, :rank])


@op
def mla_decode(
    config: DeepseekConfig, heads: int, dtype: torch.dtype, *, keys_per_task: int = 1024
) -> Op:
    """Queries [tokens * heads, rank + rope] -> weighted latents [tokens * heads, rank].

    Between them come the cache, the block table and tiles as in `Step.decode_tiles`. All of a
    token's heads share one load of the cache.
    """
    element, rank, scale = pypto_dtype(dtype), config.kv_lora_rank, config.softmax_scale
    width = rank + config.qk_rope_head_dim

    def emit(
        queries: pypto.Tensor([DYNAMIC, width], element),
        cache: pypto.Tensor([DYNAMIC, width], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        out: pypto.Tensor([DYNAMIC, rank], element),
    ):
        for tile in pypto.loop(tiles.shape[0]):
            row, sequence, position = [tiles[tile, 0] * heads, tiles[tile, 2], tiles[tile, 3]]
            softmax = OnlineSoftmax(heads, rank, heads)
            for block in pypto.loop(position // keys_per_task + 1):
                start = block * keys_per_task
                length = (position + 1 - start).min(keys_per_task)
                pages = cache, block_table, sequence, start, length
                keys = read_pages(*pages, [keys_per_task, width])
                scores = scores_of(whole_rows(queries, row, heads), keys, scale)
                values = read_pages(*pages, [keys_per_task, rank])
                mix, total = softmax.add(scores, values, is_first(block))
                if is_last(block):
                    with one_task():
                        out[row:, 0:] = pypto.cast(mix / total, element)

    def naive(a: Arguments) -> None:
        _naive(a, heads, rank, scale)

    options = jit_options(cube_merge=keys_per_task // PAGE_SIZE)
    return Op(emit, naive, options, tilings={"keys_per_task": (512, 1024)})


@op
def mla_prefill(config: DeepseekConfig, heads: int, dtype: torch.dtype) -> Op:
    """Queries [tokens, heads * (rank + rope)] -> weighted latents [tokens, heads * rank].

    Between them come the cache, the block table, tiles as in `Step.prefill_tiles`, and
    `causal_mask`. A loop body takes a tile of one head's queries.
    """
    element, rank, scale = pypto_dtype(dtype), config.kv_lora_rank, config.softmax_scale
    width = rank + config.qk_rope_head_dim

    def emit(
        queries: pypto.Tensor([DYNAMIC, heads * width], element),
        cache: pypto.Tensor([DYNAMIC, width], element),
        block_table: pypto.Tensor([DYNAMIC, DYNAMIC], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        mask: pypto.Tensor([STATIC, STATIC], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads * rank], element),
    ):
        for tile in pypto.loop(tiles.shape[0]):
            row, tokens, sequence, position = [tiles[tile, field] for field in range(4)]
            for head in pypto.loop(heads):
                softmax = OnlineSoftmax(PREFILL_TOKENS, rank, tokens)
                for block in pypto.loop(pypto.ceildiv(position + tokens, KEYS_PER_TILE)):
                    start = block * KEYS_PER_TILE
                    length = (position + tokens - start).min(KEYS_PER_TILE)
                    pages = cache, block_table, sequence, start, length
                    shape, corner = [PREFILL_TOKENS, width], [row, head * width]
                    own = pypto.view(queries, shape, corner, valid_shape=[tokens, width])
                    scores = scores_of(own, read_pages(*pages, [KEYS_PER_TILE, width]), scale)
                    scores = scores + mask_window(mask, position - start, [tokens, length])
                    values = read_pages(*pages, [KEYS_PER_TILE, rank])
                    mix, total = softmax.add(scores, values, is_first(block))
                    if is_last(block):
                        out[row:, head * rank :] = pypto.cast(mix / total, element)

    def naive(a: Arguments) -> None:
        _naive(a, heads, rank, scale)

    return Op(emit, naive, jit_options(cube_merge=KEYS_PER_TILE // PAGE_SIZE, vector_batch=4))
