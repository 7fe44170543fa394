import pytest
import torch
from support.kernels import launcher
from torch.nn import functional

from zoo_core.ops import attention
from zoo_core.ops.qkv import turn_heads, write_cache
from zoo_core.plugin.step import PAGE_SIZE, Chunk, Step, pages_for

CPU = torch.device("cpu")


def scattered_step(spans):
    """Sequences on shuffled pages: each span is (tokens cached, tokens in this step)."""
    free = torch.randperm(48).tolist()
    pages = [[free.pop() for _ in range(pages_for(start + count))] for start, count in spans]
    chunks = [Chunk([0] * n, start, own) for (start, n), own in zip(spans, pages, strict=True)]
    return Step(chunks, CPU)


def rows_in_cache(chunk):
    return [chunk.pages[p // PAGE_SIZE] * PAGE_SIZE + p % PAGE_SIZE for p in range(chunk.end)]


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "tile_keys"),
    [(8, 8, 16, 512), (14, 2, 48, 1664), (16, 1, 32, 1664)],
)
def test_paged_attention_reads_nothing_but_its_sequence(platform, heads, kv_heads, dim, tile_keys):
    step = scattered_step([(0, 1), (511, 1), (512, 1), (1700, 1), (0, 129), (450, 200), (1020, 7)])
    shape = (heads, kv_heads, dim, 0.3, torch.float32)
    kernels = {"d": attention.decode_attention(*shape), "p": attention.prefill_attention(*shape)}
    launch = launcher(kernels, platform)
    keys, values = torch.full((2, 48 * PAGE_SIZE, kv_heads * dim), torch.nan)
    queries, expected = torch.randn(len(step.positions), heads, dim), []
    for chunk, first in zip(step.chunks, step.first_rows, strict=True):
        k, v = torch.randn(2, chunk.end, kv_heads, dim)
        keys[rows_in_cache(chunk)], values[rows_in_cache(chunk)] = k.flatten(1), v.flatten(1)
        q = queries[first : first + len(chunk.token_ids)]
        visible = torch.arange(chunk.end) <= torch.arange(chunk.start, chunk.end)[:, None]
        by_head = (x.transpose(0, 1) for x in (q, k, v))
        mixed = functional.scaled_dot_product_attention(
            *by_head, visible, scale=0.3, enable_gqa=True
        )
        expected.append(mixed.transpose(0, 1))
    out, paged = torch.full_like(queries, torch.nan), (keys, values, step.block_table)
    launch(
        "d",
        queries.view(-1, dim),
        *paged,
        step.decode_tiles,
        out.view(-1, dim),
        tile_keys=tile_keys,
    )
    tiles, mask = step.prefill_tiles(attention.PREFILL_TOKENS), attention.causal_mask(CPU)
    launch("p", queries.flatten(1), *paged, tiles, mask, out.flatten(1))
    torch.testing.assert_close(out, torch.cat(expected), atol=2e-5, rtol=0)


@pytest.mark.parametrize("eps", [None, 0.1])
def test_rope_and_cache_writes_only_its_slots(platform, eps):
    step = scattered_step([(120, 19), (3, 1)])
    kernels = {
        "rope": turn_heads(6, 2, 48, 48, eps, torch.float32),
        "write": write_cache(480, 96, torch.float32),
    }
    launch = launcher(kernels, platform)
    qkv, weights, turn = torch.randn(20, 10, 48), torch.randn(1, 8, 48), torch.randn(20, 1, 24)
    angles = torch.cat([turn.cos(), turn.cos(), -turn.sin(), turn.sin()], -1)
    keys, values = torch.full((2, 48 * PAGE_SIZE, 96), torch.nan)
    queries, turned_keys = launch("rope", qkv, weights, angles)
    launch("write", turned_keys.flatten(1), qkv.flatten(1), step.slots, keys, values)
    x = qkv[:, :8] if eps is None else functional.rms_norm(qkv[:, :8], [48], eps=eps) * weights
    turned = torch.complex(x[..., :24], x[..., 24:]) * torch.polar(torch.ones_like(turn), turn)
    expected = torch.cat([turned.real, turned.imag], -1)
    torch.testing.assert_close(queries, expected[:, :6])
    torch.testing.assert_close(keys[step.slots[0]], expected[:, 6:].flatten(1))
    assert torch.equal(values[step.slots[0]], qkv[:, 8:].flatten(1))
    assert keys.isfinite().sum() == values.isfinite().sum() == 20 * 96
