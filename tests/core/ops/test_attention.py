import pytest
import torch
from torch.nn import functional

import zoo_core
from zoo_core.ops import attention
from zoo_core.ops.attention import Softmax, causal_mask, decode_attention, prefill_attention
from zoo_core.ops.kv_cache import store_rows
from zoo_core.ops.qkv import qk_rope, write_cache
from zoo_core.plugin.step import PAGE_SIZE, Chunk, Step, pages_for

CPU, FP32 = torch.device("cpu"), torch.float32


def scattered_step(spans):
    """Sequences on shuffled pages: each span is (tokens cached, tokens in this step)."""
    free = torch.randperm(48).tolist()
    pages = [[free.pop() for _ in range(pages_for(start + count))] for start, count in spans]
    chunks = [Chunk([0] * n, start, own) for (start, n), own in zip(spans, pages, strict=True)]
    return Step(chunks, CPU)


def rows_in_cache(chunk):
    return [chunk.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(chunk.end)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "tiling", "how"),
    [
        (3, 3, 16, {}, Softmax(0.3)),
        (14, 2, 48, {"heads_per_task": 1}, Softmax(0.3)),
        (4, 1, 32, {"keys_per_task": 256}, Softmax(0.3, softcap=2.0, sinks=True)),
        (2, 1, 16, {}, Softmax(0.3, window=1)),
        (6, 2, 24, {}, Softmax(0.3, window=100, sinks=True)),
        (2, 1, 16, {"keys_per_task": 256}, Softmax(0.3, window=700, softcap=2.0)),
    ],
)
def test_paged_attention_reads_nothing_but_its_sequence(check, heads, kv_heads, dim, tiling, how):
    step = scattered_step([(0, 1), (511, 1), (512, 1), (1700, 1), (0, 129), (450, 140), (1020, 7)])
    caches = torch.full((2, 48 * PAGE_SIZE, kv_heads * dim), torch.nan)
    for chunk in step.chunks:
        caches[:, rows_in_cache(chunk)] = torch.randn(2, chunk.end, kv_heads * dim)
    queries = torch.randn(len(step.positions), heads, dim)
    out, paged = torch.full_like(queries, torch.nan), (*caches, step.block_table)
    mask, sinks = attention.causal_mask(CPU), [torch.randn(heads, 1)] if how.sinks else []
    sizes, masks = (heads, kv_heads, dim, how, FP32), [mask] if how.window else []
    inputs = queries.view(-1, dim), *paged, step.decode_tiles, *masks, *sinks
    check(attention.decode_attention(*sizes, **tiling), *inputs, out.view(-1, dim))
    inputs = queries.flatten(1), *paged, step.prefill_tiles(attention.PREFILL_TOKENS), mask, *sinks
    check(
        attention.prefill_attention(*sizes, heads_per_body=2 if tiling else 1),
        *inputs,
        out.flatten(1),
    )
    if not (how.softcap or how.sinks):  # so that the naive version is checked too
        chunk = step.chunks[-1]
        k, v = caches[:, rows_in_cache(chunk)].view(2, -1, kv_heads, dim).transpose(1, 2)
        back = torch.arange(chunk.start, chunk.end)[:, None] - torch.arange(chunk.end)
        visible = (back >= 0) & (back < (how.window or chunk.end))
        expected = functional.scaled_dot_product_attention(
            queries[-7:].transpose(0, 1), k, v, visible, scale=0.3, enable_gqa=True
        )
        torch.testing.assert_close(out[-7:], expected.transpose(0, 1), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("eps", "rope_dim"), [(None, 48), (0.1, 20), (None, 0)])
def test_qk_rope(check, eps, rope_dim):
    qkv, turn = torch.randn(75, 10, 48), torch.randn(75, 1, rope_dim // 2)
    angles = [torch.cat([turn.cos(), turn.cos(), -turn.sin(), turn.sin()], -1)] if rope_dim else []
    weights = [torch.randn(1, 8, 48)] if eps else []
    queries, _ = check(qk_rope(6, 2, 48, rope_dim, eps, FP32), qkv, *weights, *angles)
    if rope_dim == 48:
        turned = torch.complex(*qkv[:, :6].chunk(2, -1)) * torch.polar(torch.ones_like(turn), turn)
        torch.testing.assert_close(queries, torch.cat([turned.real, turned.imag], -1))


def test_cache_writes_touch_only_their_slots(check):
    step = scattered_step([(120, 19), (3, 1)])
    caches = torch.full((2, 48 * PAGE_SIZE, 96), torch.nan)
    check(
        write_cache(480, 96, FP32),
        torch.randn(20, 96),
        torch.randn(20, 480),
        step.slot_mapping,
        *caches,
    )
    moves = torch.tensor([[4, 0], [4, 9], [0, 3]], dtype=torch.int32)
    check(store_rows(37, FP32), torch.randn(5, 37), moves, torch.zeros(10, 37))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "how"),
    [
        (64, 8, 128, Softmax(0.1)),
        (64, 1, 128, Softmax(0.1)),
        (28, 4, 128, Softmax(0.1)),
        (16, 2, 256, Softmax(0.1, window=300, softcap=30.0)),
    ],
)
def test_attention_compiles_with_any_grouping_of_heads(heads, kv_heads, dim, how, dtype):
    step = Step([Chunk([0], 0, [0]), Chunk([0, 0], 0, [1])], torch.device("cpu"))
    queries, cache = torch.zeros(3, heads * dim, dtype=dtype), torch.zeros(256, kv_heads * dim)
    paged, mask = (*[cache.to(dtype)] * 2, step.block_table), causal_mask(step.device)
    sizes, by_head = (heads, kv_heads, dim, how, dtype), queries.view(-1, dim)
    decode = by_head, *paged, step.decode_tiles, *[mask] * bool(how.window), by_head.clone()
    prefill = queries, *paged, step.prefill_tiles(128), mask, queries.clone()
    assert zoo_core.compile(decode_attention(*sizes), *decode).buffers["vector"]
    assert zoo_core.compile(prefill_attention(*sizes), *prefill).buffers["vector"]
