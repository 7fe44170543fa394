"""The measure beside times that were published for a real 910B.

The rows of PyPTO's makers' kernels need hicann/pypto at r0.2.0: name its folder in PYPTO_SOURCE.
"""

import copy
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from zoo_ascend.calibration import published_kernels
from zoo_ascend.graph.call import Call
from zoo_ascend.timing.stitches import LAUNCH_CYCLES
from zoo_core.ops import chip
from zoo_core.ops.tiles import round_up
from zoo_core.plugin.step import pages_for
from zoo_runner.profiling.kernels import KernelProfile, profile_kernel

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
INT8, INT32 = torch.int8, torch.int32
LOWEST, HIGHEST = 0.65, 1.35


def with_launch(profile: KernelProfile) -> int:
    return profile.estimate_cycles


def without_launch(profile: KernelProfile) -> int:
    return profile.estimate_cycles - LAUNCH_CYCLES


def without_stitch(profile: KernelProfile) -> int:
    """For a kernel that PyPTO's runtime does not schedule."""
    return max(profile.model_cycles, profile.memory_cycles)


@dataclass(frozen=True)
class Row:
    title: str
    silicon: tuple[float, ...]  # microseconds: one figure, or both ends of a range
    call: Call
    cycles: Callable[[KernelProfile], int] = without_launch

    def microseconds(self) -> float:
        return self.cycles(profile_kernel(self.title, self.call)) / chip.CYCLES_PER_MICROSECOND


def blank(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def own_rows() -> Iterator[Row]:
    measures = {
        "launch": (", with the launch (fitted)", with_launch),
        "stitches": ("", without_launch),
        "tasks": (", no stitch", without_stitch),
    }
    for kernel in published_kernels():
        note, cycles = measures[kernel.covers]
        yield Row(kernel.title + note, (kernel.microseconds,), kernel.call, cycles)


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
    yield Row("GLM attention, stitches of 1 (fitted)", (1230,), glm_attention(1))
    yield Row("Sparse attention, with the launch", (181, 203), sparse_attention(), with_launch)


def calibration() -> None:
    rows = list(own_rows())
    if os.environ.get("PYPTO_SOURCE"):
        rows += makers_rows()
    else:
        print("Set PYPTO_SOURCE to the folder of hicann/pypto at r0.2.0 for the makers' four rows.")
    print(f"{'microseconds':40}{'silicon':>12}{'simulated':>12}  ratio")
    for row in rows:
        ours = row.microseconds()
        ratios = sorted(ours / figure for figure in row.silicon)
        verdict = "" if ratios[0] >= LOWEST and ratios[-1] <= HIGHEST else "  OUT OF RANGE"
        published = "-".join(f"{figure:g}" for figure in row.silicon)
        shown = "-".join(f"{ratio:.2f}" for ratio in ratios)
        print(f"{row.title:40}{published:>12}{ours:12.1f}  {shown}{verdict}", flush=True)
