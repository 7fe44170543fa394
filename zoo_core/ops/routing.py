"""Choosing experts for each token, and weighing them."""

from collections.abc import Callable

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.tiles import VECTOR_ROWS, Tile, round_up, rows_of, tuned

Score = Callable[[Tile], Tile]


def set_routing_tile(width: int) -> None:
    """topk and gather cannot split a row."""
    pypto.set_vec_tile_shapes(4, round_up(width, 16))


def routing_weights(
    experts: int, chosen: int, score: Score, *, normalize: bool, gain: float
) -> Kernel:
    """(router logits, chosen experts) -> their weights: from the scores, never the bias."""

    def weigh(logits: Tile, picks: Tile) -> Tile:
        scores = pypto.gather(score(logits), -1, picks)
        if normalize:
            scores = scores / (pypto.sum(scores, -1, keepdim=True) + 1e-20)
        return scores * gain

    @pypto.frontend.jit(**tuned())
    def routing_weights(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        picks: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
        out: pypto.Tensor([DYNAMIC, chosen], DT_FP32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            out[row:, 0:] = weigh(
                rows_of(logits, row, VECTOR_ROWS), rows_of(picks, row, VECTOR_ROWS)
            )

    return routing_weights
