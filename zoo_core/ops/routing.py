"""Choosing experts for each token, and weighing them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch import Tensor
from torch.nn import functional

from zoo_core.ops.activations import sigmoid, softplus
from zoo_core.ops.attention import MASKED
from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Index,
    Tile,
    columns_of,
    round_up,
    rows_of,
    to_fp32,
    with_rows,
)

__all__ = ["Routing", "routing_weights", "set_routing_tile"]

Score = Callable[[Tile], Tile]
NaiveScore = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Routing:
    """How tokens choose their experts. The fields have the names of transformers' configs."""

    n_routed_experts: int
    num_experts_per_tok: int
    scoring_func: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    norm_topk_prob: bool = True
    """Whether a token's weights are scaled to sum to 1."""
    routed_scaling_factor: float = 1.0
    """What the weights are then multiplied by."""
    n_group: int = 1
    topk_group: int | None = None
    """If set, a token's experts lie in this many of `n_group` equal groups: those whose best two
    scores have the largest sum."""

    @property
    def group_size(self) -> int:
        """The number of experts in a group."""
        return self.n_routed_experts // self.n_group


def set_routing_tile(width: int) -> None:
    """Tile the vector ops that follow in whole rows, which topk and gather cannot split."""
    pypto.set_vec_tile_shapes(4, round_up(width, 16))


def softmax(logits: Tile) -> Tile:
    weights = pypto.exp(logits - pypto.amax(logits, -1, keepdim=True))
    return weights / pypto.sum(weights, -1, keepdim=True)


SCORES: dict[str, tuple[Score, NaiveScore]] = {
    "softmax": (softmax, lambda logits: logits.softmax(-1)),
    "sigmoid": (sigmoid, torch.sigmoid),
    "sqrtsoftplus": (lambda x: pypto.sqrt(softplus(x)), lambda x: functional.softplus(x).sqrt()),
}
"""Each scoring function on a tile, and in torch."""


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


def _biased_scores(
    score: Score, logits: Tile, bias: Tile, row: Index, first: int, count: int
) -> Tile:
    if score is softmax and count < logits.shape[1]:  # a score depends on the whole row
        whole = score(rows_of(logits, row, VECTOR_ROWS))
        scores = pypto.view(
            whole, [VECTOR_ROWS, count], [0, first], valid_shape=[whole.valid_shape[0], count]
        )
    else:
        scores = score(columns_of(logits, row, VECTOR_ROWS, first, count))
    return scores + pypto.view(bias, [1, count], [0, first])


@op
def choose_groups(config: Routing) -> Op:
    """Logits [tokens, experts], bias [1, experts] -> the best groups, `topk_group` a token."""
    experts, size, kept = config.n_routed_experts, config.group_size, config.topk_group
    score, naive_score = SCORES[config.scoring_func]

    def group_scores(logits: Tile, bias: Tile, row: Index) -> Tile:
        sums = []
        for first in range(0, experts, size):
            scores = _biased_scores(score, logits, bias, row, first, size)
            sums.append(pypto.sum(pypto.topk(scores, 2, -1, True)[0], -1, keepdim=True))
        joined = pypto.concat(sums, -1) if len(sums) > 1 else sums[0]
        return with_rows(joined, sums[0].valid_shape[0])

    def emit(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        bias: pypto.Tensor([1, experts], DT_FP32),
        out: pypto.Tensor([DYNAMIC, kept], DT_INT32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            out[row:, 0:] = pypto.topk(group_scores(logits, bias, row), kept, -1, True)[1]

    def naive(a: Arguments) -> None:
        by_group = (naive_score(a.logits) + a.bias).unflatten(1, (-1, size))
        a.out[:] = by_group.topk(2).values.sum(-1).topk(a.out.shape[1]).indices

    return Op(emit, naive)


@op
def choose_experts(config: Routing) -> Op:
    """Router logits [tokens, experts], bias [1, experts] -> the best by score plus bias.

    With groups, the kept groups and each expert's group [1, experts] follow the bias.
    """
    experts, kept, chosen = config.n_routed_experts, config.topk_group, config.num_experts_per_tok
    score, naive_score = SCORES[config.scoring_func]

    def within(groups: Tile, group_of: Tile, row: Index, scores: Tile) -> Tile:
        own = pypto.expand_clone(group_of, scores.shape, valid_shape=scores.valid_shape)
        distance = None
        for pick in range(groups.shape[1]):
            apart = pypto.abs(own - to_fp32(columns_of(groups, row, VECTOR_ROWS, pick, 1)))
            distance = apart if distance is None else pypto.minimum(distance, apart)
        return pypto.where(pypto.eq(distance, 0.0), scores, MASKED)

    def emit(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        bias: pypto.Tensor([1, experts], DT_FP32),
        groups: pypto.Tensor([DYNAMIC, kept], DT_INT32) if kept else None,
        group_of: pypto.Tensor([1, experts], DT_FP32) if kept else None,
        out: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            scores = _biased_scores(score, logits, bias, row, 0, experts)
            allowed = within(groups, group_of, row, scores) if kept else scores
            out[row:, 0:] = pypto.topk(allowed, chosen, -1, True)[1]

    def naive(a: Arguments) -> None:
        scores = naive_score(a.logits) + a.bias
        if kept:
            scores = scores.where((a.group_of[..., None] == a.groups[:, None]).any(-1), MASKED)
        a.out[:] = scores.topk(chosen).indices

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
