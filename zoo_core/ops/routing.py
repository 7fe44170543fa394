"""Choosing experts for each token, and weighing them."""

from collections.abc import Callable

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch import Tensor

from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import VECTOR_ROWS, Tile, round_up, rows_of

__all__ = ["routing_weights", "set_routing_tile"]

Score = Callable[[Tile], Tile]
NaiveScore = Callable[[Tensor], Tensor]


def set_routing_tile(width: int) -> None:
    """Tile the vector ops that follow in whole rows, which topk and gather cannot split."""
    pypto.set_vec_tile_shapes(4, round_up(width, 16))


def softmax(logits: Tile) -> Tile:
    weights = pypto.exp(logits - pypto.amax(logits, -1, keepdim=True))
    return weights / pypto.sum(weights, -1, keepdim=True)


def naive_softmax(logits: Tensor) -> Tensor:
    return logits.softmax(-1)


@op
def top_experts(experts: int, chosen: int) -> Op:
    """Router logits [tokens, experts] -> the experts with the largest [tokens, chosen]."""

    def emit(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        out: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            out[row:, 0:] = pypto.topk(rows_of(logits, row, VECTOR_ROWS), chosen, -1, True)[1]

    def naive(a: Arguments) -> None:
        a.out[:] = a.logits.topk(chosen).indices

    return Op(emit, naive)


@op
def routing_weights(
    experts: int,
    chosen: int,
    score: Score,
    *,
    normalize: bool,
    gain: float,
    naive_score: NaiveScore | None = None,
) -> Op:
    """Router logits [tokens, experts], picks [tokens, chosen] -> their weights [tokens, chosen].

    `score` maps a tile of logits to scores, and `naive_score` does so in torch. A router's bias
    steers the choice alone, so it has no part here.
    """

    def weigh(logits: Tile, picks: Tile) -> Tile:
        scores = pypto.gather(score(logits), -1, picks)
        if normalize:
            scores = scores / (pypto.sum(scores, -1, keepdim=True) + 1e-20)
        return scores * gain

    def emit(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        picks: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
        out: pypto.Tensor([DYNAMIC, chosen], DT_FP32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            out[row:, 0:] = weigh(
                rows_of(logits, row, VECTOR_ROWS), rows_of(picks, row, VECTOR_ROWS)
            )

    def naive(a: Arguments) -> None:
        assert naive_score
        scores = naive_score(a.logits).gather(1, a.picks.long())
        a.out[:] = gain * (scores / (scores.sum(1, True) + 1e-20) if normalize else scores)

    return Op(emit, naive if naive_score else None)
