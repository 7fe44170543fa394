"""From token ids to rows, and from logits back to token ids."""

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops.compat import forwarding
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import Tile, pypto_dtype, set_vector_tile, to_fp32, whole_rows

__all__ = ["embedding", "greedy_pick"]

_PICK_TILE_ELEMENTS = 4096  # `where` needs scratch space beside its three tiles


@op
def embedding(
    vocabulary: int,
    width: int,
    dtype: torch.dtype,
    copies: int = 1,
    *,
    scale: float = 1.0,
    positions: int | None = None,
) -> Op:
    """Token ids [tokens], table [vocabulary, width] -> their rows times `scale`, in FP32.

    With `positions`, it also takes position ids [tokens] and a table [positions, width], whose
    rows it adds. The result is [tokens, copies * width], with the copies side by side.
    """
    element = pypto_dtype(dtype)

    def emit(
        token_ids: pypto.Tensor([DYNAMIC], DT_INT32),
        table: pypto.Tensor([vocabulary, width], element),
        position_ids: pypto.Tensor([DYNAMIC], DT_INT32) if positions else None,
        position_table: pypto.Tensor([positions, width], element) if positions else None,
        out: pypto.Tensor([DYNAMIC, copies * width], DT_FP32),
    ):
        # Plain loads: a gather with a ragged tile of indices fails PyPTO's checks after lowering.
        for row in pypto.loop(token_ids.shape[0]):
            set_vector_tile([1, width])
            for copy in range(copies):
                x = to_fp32(whole_rows(table, token_ids[row], 1))
                if scale != 1.0:
                    x = x * scale
                if positions:
                    x = x + to_fp32(whole_rows(position_table, position_ids[row], 1))
                out[row:, copy * width :] = x

    def naive(a: Arguments) -> None:
        x = a.table[a.token_ids].float() * scale
        a.out[:] = (x + a.position_table[a.position_ids] if positions else x).repeat(1, copies)

    return Op(emit, naive)


def _first_maximum(scores: Tile, ids: Tile) -> Tile:
    """Not topk, whose choice among ties can change with lowering."""
    is_best = pypto.eq(scores - pypto.amax(scores, -1, keepdim=True), 0.0)
    return pypto.amin(pypto.where(is_best, ids, float(ids.shape[-1])), -1, keepdim=True)


@op
def greedy_pick(vocabulary: int) -> Op:
    """Logits [rows, vocabulary], FP32 ids [1, n] holding 0..n-1 -> the best id below n [rows, 1].

    A tie goes to the lowest id, and a row with a NaN gets n. The ids are an input because so long
    an arange fails lowering.
    """

    def emit(
        logits: pypto.Tensor([DYNAMIC, vocabulary], DT_FP32),
        ids: pypto.Tensor([1, pypto.STATIC], DT_FP32),
        out: pypto.Tensor([DYNAMIC, 1], DT_INT32),
    ):
        for row in pypto.loop(logits.shape[0]):
            set_vector_tile(ids.shape, _PICK_TILE_ELEMENTS)
            best = _first_maximum(pypto.view(logits, ids.shape, [row, 0]), ids)
            out[row:, 0:] = pypto.cast(best, DT_INT32, pypto.CastMode.CAST_RINT)

    def naive(a: Arguments) -> None:
        logits = a.logits[:, : a.ids.shape[1]]
        a.out[:, 0] = torch.where(logits.isnan().any(1), logits.shape[1], logits.argmax(1))

    return Op(emit, naive)


__getattr__ = forwarding(__name__, "end_kernels")
