"""The measure beside times that were published for a real 910B.

The rows of PyPTO's makers' kernels need hicann/pypto at r0.2.0: name its folder in PYPTO_SOURCE.
The held-out rows need BobbyWeng/cannbot-ascendc-vs-pypto: name its folder in CANNBOT_SOURCE.
"""

import copy
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from zoo_ascend.calibration import fitted_kernels, published_kernels
from zoo_ascend.graph.call import Call
from zoo_core.ops import chip
from zoo_core.ops.tiles import round_up
from zoo_core.plugin.step import pages_for
from zoo_runner.profiling.kernels import profile_kernel

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INT8, INT32, UINT8, BOOL = torch.int8, torch.int32, torch.uint8, torch.bool

# Each operator's kernel, its rows at batch 1, and its tensors' types and widths.
HELD_OUT: dict[str, tuple[str, int, list[Any]]] = {
    "mul": ("mul_kernel_2d", 3072, [(F16, 32)] * 3),
    "not": ("not_kernel", 256, [(BOOL, 384)] * 2),
    "or": ("or_kernel", 256, [(UINT8, 384)] * 3),
    "div": ("div_kernel_2d", 3072, [(F16, 256), (F16, 1), (F16, 256)]),
    "equal": ("equal_kernel", 256, [(F16, 384), (F16, 384), (BOOL, 384)]),
    "where": ("where_kernel", 256, [(BOOL, 384), *[(F16, 384)] * 3]),
    "layernorm": ("layernorm_kernel_2d", 256, [(F16, 32)] * 2),
    "softmax": ("softmax_kernel_2d", 256, [(F16, 32)] * 2),
    "reduce_sum": ("reduce_sum_fp32_kernel", 256, [(F32, 384), (F32,)]),
}


@dataclass(frozen=True)
class Row:
    title: str
    silicon: tuple[float, ...]  # microseconds: one figure, or both ends of a range
    call: Call
    with_launch: bool = False  # or else from the first task to the last, as a swimlane shows

    def microseconds(self) -> float:
        profile = profile_kernel(self.title, self.call)
        first = 0 if self.with_launch else min(span.start for span in profile.swimlane)
        return (profile.estimate_cycles - first) / chip.CYCLES_PER_MICROSECOND


def blank(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def own_rows() -> Iterator[Row]:
    for kernel in published_kernels():
        if kernel.covers == "tasks":
            yield Row(kernel.title, (kernel.microseconds,), kernel.call)
    for kernel in fitted_kernels():
        yield Row(f"{kernel.title} (fitted)", (kernel.microseconds,), kernel.call, True)


def held_out_rows(operators: Path) -> Iterator[Row]:
    def rows(name: str, kernel: str, shapes: Callable[[int], list[torch.Tensor]]) -> Iterator[Row]:
        jit = runpy.run_path(str(operators / name / f"pypto/src/{name}_impl.py"))[kernel]
        for batch in (1, 2, 4, 8, 16, 32, 64):
            if (report := operators / name / f"reports/parsed/pypto_b{batch}.json").is_file():
                saved = json.loads(report.read_text())
                time = (saved.get("kernel_type_breakdown") or saved["by_type"])["KERNEL_MIX_AIC"]
                call = Call.bind(jit, *shapes(batch))
                yield Row(f"{name}, batch {batch}", (time["mean_us"],), call, True)

    def tensors(height: int, kinds: list[Any], batch: int) -> list[torch.Tensor]:
        return [blank(dtype, height * batch, *width) for dtype, *width in kinds]

    for name, (kernel, height, kinds) in HELD_OUT.items():
        yield from rows(name, kernel, partial(tensors, height, kinds))
    yield from rows(
        "transpose", "transpose_2d", lambda _: [blank(F16, 256, 384), blank(F16, 384, 256)]
    )


def makers_module(folder: str, name: str) -> ModuleType:
    """Their modules import torch-npu, though their kernels do not use it."""
    path = Path(os.environ["PYPTO_SOURCE"], "models", folder)
    if not (path / f"{name}.py").is_file():
        sys.exit(f"PYPTO_SOURCE must name hicann/pypto at r0.2.0, and there is no {path / name}.py")
    sys.modules["torch_npu"] = ModuleType("torch_npu")
    try:
        with mock.patch("sys.path", [str(path), *sys.path]):
            return importlib.import_module(name)
    finally:
        del sys.modules["torch_npu"]


def indexer_prolog() -> Call:
    module = makers_module("deepseek_v32_exp", "lightning_indexer_prolog_quant_impl")
    tokens, hidden, rank, heads, width, pages = 8, 7168, 1536, 64, 128, 2048
    caches = [blank(INT8, pages, 128, 1, width), blank(F16, pages, 128, 1, 1)]
    tiles = module.IndexerPrologQuantConfigs(
        q_linear=[16, 16, 512, 512, 128, 128],
        q_hd=[32, 32, 128, 128, 128, 128],
        k_linear=[16, 16, 512, 512, 64, 64],
        w_linear=[16, 16, 1024, 1024, 32, 32],
        unroll_list=[32, 16, 8, 4, 2, 1],
        cube_l1_reuse_setting={1: 4},
        pg_upper_bound=8192,
        block_size=128,
        t_sub_tile=1,
        chunk_size=2,
        vec_nbuffer_setting={-1: 1},
    )
    return Call.bind(
        module.lightning_indexer_prolog_quant,
        *(blank(BF16, tokens, hidden), blank(INT8, tokens, rank), blank(F32, tokens, 1)),
        *(blank(INT8, rank, heads * width), blank(F32, heads * width, 1)),
        *(blank(BF16, hidden, width), blank(BF16, hidden, heads)),
        *[blank(BF16, width)] * 2,
        *[blank(BF16, tokens, 64)] * 2,
        *[blank(BF16, width, width)] * 2,
        *(*caches, blank(torch.int64, tokens)),
        *(blank(INT8, tokens, heads, width), blank(F16, tokens, heads, 1)),
        *(*caches, blank(F16, tokens, heads)),
        tiles,
        module.IndexerPrologQuantAttr(eps=1e-6, layerout_query="TND", layerout_key="PA_BSND"),
    )


def glm_attention(stitched: int, batch: int = 8, context: int = 16384) -> Call:
    kernel = copy.copy(makers_module("glm_v4_5", "glm_attention").ifa_func_kernel)
    kernel._runtime_options = {**kernel._runtime_options, "stitch_function_max_num": stitched}
    pages = round_up(pages_for(context), 4)  # it reads the block table four pages at a time
    queries, cache = blank(BF16, batch, 12, 128), blank(BF16, batch * pages, 128, 1, 128)
    table = torch.arange(batch * pages, dtype=INT32).view(batch, pages)
    lengths = torch.full([batch], context, dtype=INT32)
    return Call.bind(kernel, queries, cache, cache, table, lengths, queries)


def sparse_attention(contexts: Sequence[int] = (65536, 16381, 666, 15), new: int = 2) -> Call:
    module = makers_module("deepseek_v32_exp", "sparse_flash_attention_quant_impl")
    lengths = torch.tensor(contexts, dtype=INT32)
    batch, tokens, slots = len(contexts), len(contexts) * new, sum(map(pages_for, contexts)) * 128
    heads, top = 128, 2048
    tiles = module.SaTileShapeConfig(128, top, [128] * 6, [8, top], [128] * 6, [64, 128])
    return Call.bind(
        module.sparse_flash_attention_quant_d,
        *(blank(BF16, tokens * heads, 512), blank(BF16, tokens * heads, 64)),
        *(blank(INT8, slots, 512), blank(BF16, slots, 64), blank(F32, slots, 4)),
        *(torch.zeros(tokens, top, dtype=INT32), torch.zeros(batch, 512, dtype=INT32), lengths),
        blank(BF16, batch, tokens // batch, heads, 512),
        *(heads, 1, 576**-0.5, top, 128, 512, tiles),
    )


def makers_rows() -> Iterator[Row]:
    yield Row("Indexer prolog", (49,), indexer_prolog())
    yield Row("GLM attention", (180,), glm_attention(128))
    yield Row("GLM attention, stitches of 1", (1230,), glm_attention(1))
    yield Row("Sparse attention, with the launch", (181, 203), sparse_attention(), True)


def calibration() -> None:
    rows = list(own_rows())
    if os.environ.get("PYPTO_SOURCE"):
        rows += makers_rows()
    else:
        print("Set PYPTO_SOURCE to the folder of hicann/pypto at r0.2.0 for the makers' four rows.")
    compare(rows, 0.7, 1.3)


def held_out() -> None:
    operators = Path(os.environ.get("CANNBOT_SOURCE", ""), "operators")
    if operators.is_dir():
        compare(held_out_rows(operators), 0.75, 1.25)
    else:
        print("Set CANNBOT_SOURCE to the folder of BobbyWeng/cannbot-ascendc-vs-pypto.")


def compare(rows: Iterable[Row], lowest: float, highest: float) -> None:
    print(f"{'microseconds':40}{'silicon':>12}{'simulated':>12}  ratio")
    for row in rows:
        ours = row.microseconds()
        ratios = sorted(ours / figure for figure in row.silicon)
        verdict = "" if ratios[0] >= lowest and ratios[-1] <= highest else "  OUT OF RANGE"
        published = "-".join(f"{figure:g}" for figure in row.silicon)
        shown = "-".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{row.title:40}{published:>12}{ours:12.1f}  {shown}{verdict}", flush=True)
