"""Group-limited routing: keep the best groups of experts, then the best experts within them."""

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.activations import sigmoid
from zoo_core.ops.attention import MASKED
from zoo_core.ops.routing import set_routing_tile
from zoo_core.ops.tiles import VECTOR_ROWS, Index, Tile, columns_of, to_fp32, with_rows
from zoo_deepseek_v3_2.config import DeepseekV32Config


def _biased_scores(logits: Tile, bias: Tile, row: Index, first: int, count: int) -> Tile:
    scores = sigmoid(columns_of(logits, row, VECTOR_ROWS, first, count))
    return scores + pypto.view(bias, [1, count], [0, first])


@op
def choose_groups(config: DeepseekV32Config) -> Op:
    """Router logits [tokens, experts], bias [1, experts] -> the kept groups [tokens, topk_group].

    A group's score is the sum of its best two experts' scores.
    """
    experts, size, kept = config.n_routed_experts, config.group_size, config.topk_group

    def group_scores(logits: Tile, bias: Tile, row: Index) -> Tile:
        sums = []
        for first in range(0, experts, size):
            best_two, _ = pypto.topk(_biased_scores(logits, bias, row, first, size), 2, -1, True)
            sums.append(pypto.sum(best_two, -1, keepdim=True))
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
        by_group = (a.logits.sigmoid() + a.bias).unflatten(1, (-1, size))
        a.out[:] = by_group.topk(2).values.sum(-1).topk(kept).indices

    return Op(emit, naive)


@op
def choose_experts(config: DeepseekV32Config) -> Op:
    """Logits, bias, kept groups, each expert's group [1, experts] -> picks [tokens, chosen]."""
    experts, kept, chosen = config.n_routed_experts, config.topk_group, config.num_experts_per_tok

    def within(groups: Tile, group_of: Tile, row: Index, scores: Tile) -> Tile:
        own = pypto.expand_clone(group_of, scores.shape, valid_shape=scores.valid_shape)
        distance = None
        for pick in range(kept):
            apart = pypto.abs(own - to_fp32(columns_of(groups, row, VECTOR_ROWS, pick, 1)))
            distance = apart if distance is None else pypto.minimum(distance, apart)
        return pypto.where(pypto.eq(distance, 0.0), scores, MASKED)

    def emit(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        bias: pypto.Tensor([1, experts], DT_FP32),
        groups: pypto.Tensor([DYNAMIC, kept], DT_INT32),
        group_of: pypto.Tensor([1, experts], DT_FP32),
        out: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            scores = _biased_scores(logits, bias, row, 0, experts)
            out[row:, 0:] = pypto.topk(within(groups, group_of, row, scores), chosen, -1, True)[1]

    def naive(a: Arguments) -> None:
        allowed = (a.group_of[..., None] == a.groups[:, None]).any(-1)
        a.out[:] = (a.logits.sigmoid() + a.bias).where(allowed, MASKED).topk(chosen).indices

    return Op(emit, naive)
