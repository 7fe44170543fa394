"""Our kernels beside those of PyPTO's makers, by the same measure and in one run.

It needs hicann/pypto at r0.2.0: name its folder in PYPTO_SOURCE. At each size, their kernel takes
the quickest of the tilings that their own tests use. Each side is one launch.
"""

import os
from collections.abc import Callable, Iterator
from functools import cache, partial

import torch
from silicon import (
    BF16,
    F16,
    F32,
    INT8,
    INT32,
    blank,
    glm_attention,
    makers_module,
    sparse_attention,
)

from zoo_ascend.graph.call import Call
from zoo_core.ops.attention import Softmax, decode_attention
from zoo_core.plugin.step import pages_for
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, Phase, dry_network
from zoo_runner.execution.fusion import fuse
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.kernels import profile_calls

Pair = tuple[str, Call, *tuple[Call, ...]]  # a shape, ours, and theirs in each of its tilings

DECODES = [(4, 8200), (16, 2100), (16, 8200), (64, 4100)]  # batches and contexts
PROMPTS = [128, 256, 512, 1024, 2048]
DEEPSEEK = "deepseek_v32_exp"


@cache
def network(model: str, quantization: str | None) -> Network:
    return dry_network(resolve(model), Build(quantization=quantization), routed=True)


def ours(
    model: str, phase: Phase, batch: int, context: int, *stems: str, w8a8: bool = False
) -> Call:
    """Those of the first layer's kernels whose names start with a stem, fused."""
    layer = DryStep(network(model, "w8a8" if w8a8 else None), phase, batch, context).layer(0)
    chosen = [launch for launch in layer if launch[0].startswith(stems)]
    return fuse(stems[0], chosen) if len(chosen) > 1 else chosen[0][1]


def block_table(batch: int, context: int) -> torch.Tensor:
    return torch.arange(batch * pages_for(context), dtype=INT32).view(batch, -1)


def paged_attention() -> Iterator[Pair]:
    """GLM's 12 query heads on one key-value head. Both sides are in BF16."""
    kernel = decode_attention(12, 1, 128, Softmax(128**-0.5), BF16)
    for batch, context in [(8, 16384), *DECODES]:
        table, queries = block_table(batch, context), blank(BF16, batch * 12, 128)
        cache = blank(BF16, table.numel() * 128, 128)
        tiles = torch.tensor([(n, 1, n, context - 1) for n in range(batch)], dtype=INT32)
        own = Call.bind(kernel, queries, cache, cache, table, tiles, queries)
        yield f"{batch} x {context:,}", own, glm_attention(128, batch, context)


def mla_prolog() -> Iterator[Pair]:
    """Ours is W8A8, with a BF16 cache. Theirs has BF16 down projections, and an INT8 cache."""
    module = makers_module(DEEPSEEK, "mla_prolog_quant_impl")
    few, many = module.MlaTileConfig(), module.MlaTileConfig()
    vars(few).update(mv_tile=8, q_vec_tile0=1, q_vec_tile1=32, k_vec_tile0=2, k_vec_tile1=512)
    vars(many).update(mv_tile=8, q_vec_tile0=32, q_vec_tile1=128, k_vec_tile0=32, k_vec_tile1=512)
    few.unroll_list, many.unroll_list = [8, 4, 2, 1], [128, 64, 32, 16, 8, 4, 2, 1]
    many.tile_bs, many.m_tile, many.pre_quant_cube_tile[:2] = 128, 128, [128, 128]
    rope = partial(module.RopeTileShapeConfig, four_dim=[16, 128, 128, 128])
    tilings = [
        (module.mla_prolog_quant_d, few, rope([128, 128], [128, 128, 128])),
        (module.mla_prolog_quant_p, many, rope([32, 64], [32, 32, 128])),
    ]
    caches = [blank(t, 64, 128, 1, width) for t, width in ((INT8, 512), (BF16, 64), (F32, 4))]
    for tokens in (4, 8, 16, 64):
        arguments = (
            *(blank(BF16, tokens, 7168), blank(BF16, 7168, 1536), blank(INT8, 1536, 128 * 192)),
            *(blank(F32, 128 * 192, 1), blank(BF16, 128, 128, 512), blank(BF16, 7168, 576)),
            *(blank(BF16, 1536), blank(BF16, 512), *[blank(BF16, tokens, 64)] * 2),
            *(blank(torch.int64, tokens), *caches, blank(INT8, tokens, 1536)),
            *(blank(F32, tokens, 1), blank(BF16, tokens, 128, 512), blank(BF16, tokens, 128, 64)),
            *(*caches, 1e-5, 1e-5, "PA_BSND"),
        )
        theirs = (Call.bind(kernel, *arguments, *tiles) for kernel, *tiles in tilings)
        own = ours("deepseek-v3.2", "decode", tokens, 128, "mla_", "q_up", w8a8=True)
        yield f"{tokens} tokens", own, *theirs


def indexer() -> Iterator[Pair]:
    """Scores and the top 2,048. Our queries and keys are BF16, and theirs INT8."""
    module = makers_module(DEEPSEEK, "lightning_indexer_quant_impl")
    options = [128, 64, 32, 16, 8, 4, 1], module.LightningIndexerConfigs(), 2048
    for batch, context in DECODES:
        table = block_table(batch, context)
        theirs = Call.bind(
            module.lightning_indexer_decode,
            *(blank(INT8, batch, 64, 128), blank(F16, batch, 64, 1)),
            *(blank(INT8, table.numel(), 128, 1, 128), blank(F16, table.numel(), 128, 1)),
            *(blank(F16, batch, 64), torch.full([batch], context, dtype=INT32), table),
            *(blank(INT32, batch, 1, 2048), *options),
        )
        own = ours("deepseek-v3.2", "decode", batch, context, "index_scores", "top_keys")
        yield f"{batch} x {context:,}", own, theirs


def sparse() -> Iterator[Pair]:
    """Our cache is BF16. Theirs is INT8, which they dequantise."""
    for batch, context in DECODES:
        own = ours("deepseek-v3.2", "decode", batch, context, "sparse_attention")
        yield f"{batch} x {context:,}", own, sparse_attention([context] * batch, 1)


def delta_rule() -> Iterator[Pair]:
    """A prompt, with Qwen3.5-4B's 16 key heads and 32 value heads. Both sides are in FP32."""
    module = makers_module("qwen3_next", "gated_delta_rule_impl")
    kernel, state = module.chunk_gated_delta_rule(1, 16, 32, 128, 128), blank(F32, 1, 32, 128, 128)
    for tokens in PROMPTS:
        keys, values = blank(F32, tokens, 16, 128), blank(F32, tokens, 32, 128)
        theirs = Call.bind(
            kernel,
            *(keys, keys, values, *[blank(F32, tokens, 32)] * 2, state),
            *(*[blank(F32, 128, 128)] * 2, blank(F32, 16, 128)),
            *(torch.tensor([0, tokens], dtype=INT32), values, state),
        )
        own = ours("qwen3.5-4b", "prefill", 1, tokens, "delta_sums", "delta_solve", "delta_scan")
        yield f"{tokens:,} tokens", own, theirs


def show(pairs_of: Callable[[], Iterator[Pair]]) -> None:
    print(f"{pairs_of.__name__}. {pairs_of.__doc__}")
    pairs = list(pairs_of())
    profiles = iter(profile_calls([(shape, call) for shape, *calls in pairs for call in calls]))
    for shape, *calls in pairs:
        own, *theirs = (next(profiles).microseconds for _ in calls)
        print(f"  {shape:14}{own:8,.0f}{min(theirs):8,.0f}{own / min(theirs):8.2f}", flush=True)


def against_the_makers() -> None:
    if not os.environ.get("PYPTO_SOURCE"):
        print("Set PYPTO_SOURCE to the folder of hicann/pypto at r0.2.0.")
        return
    print("Simulated microseconds with the launch: ours, theirs, and the ratio.")
    for pairs_of in (paged_attention, mla_prolog, indexer, sparse, delta_rule):
        show(pairs_of)
