"""From token ids to rows, and from logits back to token ids."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.linear import linear
from zoo_core.ops.norm import rms_norm
from zoo_core.ops.tiles import Tile, pypto_dtype, set_vector_tile, to_fp32, tuned, whole_rows

_PICK_TILE_ELEMENTS = 4096  # `where` needs scratch space beside its three tiles


def embedding(vocabulary: int, width: int, dtype: torch.dtype, copies: int = 1) -> Kernel:
    """(token ids, table) -> their rows in FP32, `copies` times side by side."""
    element = pypto_dtype(dtype)

    @pypto.frontend.jit(**tuned())
    def embedding(
        token_ids: pypto.Tensor([DYNAMIC], DT_INT32),
        table: pypto.Tensor([vocabulary, width], element),
        out: pypto.Tensor([DYNAMIC, copies * width], DT_FP32),
    ):
        # Plain loads: a gather with a ragged tile of indices fails PyPTO's checks after lowering.
        for row in pypto.loop(token_ids.shape[0]):
            set_vector_tile([1, width])
            for copy in range(copies):
                out[row:, copy * width :] = to_fp32(whole_rows(table, token_ids[row], 1))

    return embedding


def _first_maximum(scores: Tile, ids: Tile) -> Tile:
    """Not topk, whose choice among ties can change with lowering."""
    is_best = pypto.eq(scores - pypto.amax(scores, -1, keepdim=True), 0.0)
    return pypto.amin(pypto.where(is_best, ids, float(ids.shape[-1])), -1, keepdim=True)


def greedy_pick(vocabulary: int) -> Kernel:
    """(logits, ids FP32 [1, n] holding 0..n-1) -> the first best of each row's first n logits.

    A row with a NaN gets n. The ids are an input because so long an arange fails lowering.
    """

    @pypto.frontend.jit(**tuned())
    def greedy_pick(
        logits: pypto.Tensor([DYNAMIC, vocabulary], DT_FP32),
        ids: pypto.Tensor([1, pypto.STATIC], DT_FP32),
        out: pypto.Tensor([DYNAMIC, 1], DT_INT32),
    ):
        for row in pypto.loop(logits.shape[0]):
            set_vector_tile(ids.shape, _PICK_TILE_ELEMENTS)
            best = _first_maximum(pypto.view(logits, ids.shape, [row, 0]), ids)
            out[row:, 0:] = pypto.cast(best, DT_INT32, pypto.CastMode.CAST_RINT)

    return greedy_pick


def end_kernels(vocabulary: int, width: int, eps: float, dtype: torch.dtype) -> dict[str, Kernel]:
    """The kernels that `Runner` launches before the first layer and after the last."""
    return {
        "embedding": embedding(vocabulary, width, dtype),
        "norm": rms_norm(width, eps, dtype),
        "lm_head": linear(width, vocabulary, dtype),
        "greedy_pick": greedy_pick(vocabulary),
    }
