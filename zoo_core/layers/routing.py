"""The router of a mixture of experts."""

import torch
from torch import Tensor

from zoo_core.layers.declarations import weight
from zoo_core.layers.linear import Linear
from zoo_core.layers.module import Module
from zoo_core.ops import routing as ops
from zoo_core.ops.routing import Routing
from zoo_core.plugin import Spec, Stored


class Router(Module):
    """x -> each token's experts and their weights [tokens, chosen], which `RoutedExperts` takes.

    `bias` is the projection's. `score_bias` names a stored tensor that is added to the scores for
    the choice, but not for the weights. It reports its choices as "groups" and "experts".
    """

    def __init__(
        self,
        width: int,
        routing: Routing,
        spec: Spec,
        *,
        bias: bool = False,
        score_bias: str | None = None,
    ) -> None:
        count, chosen = routing.n_routed_experts, routing.num_experts_per_tok
        self.router = Linear(width, count, spec, bias=bias, w8a8=False).stored_as("")
        self.score_bias = self.group_of = self.choose_groups = None
        if score_bias:
            # The twin's scores saturate, so a larger bias would keep some experts from any token.
            self.score_bias = weight(
                {score_bias: Stored(shape=(count,), std=0.1, stress=(0, 2e-3))}
            )
        elif routing.topk_group:
            self.score_bias = weight({}, prepare=lambda: torch.zeros(1, count))
        if routing.topk_group:
            groups = torch.arange(count)[None] // routing.group_size
            self.group_of = weight({}, prepare=groups.float)
            self.choose_groups = ops.choose_groups(routing)
        plain = self.score_bias is None  # scores then rank as the logits do
        self.choose_experts = (
            ops.top_experts(count, chosen) if plain else ops.choose_experts(routing)
        )
        score, naive_score = ops.SCORES[routing.scoring_func]
        self.routing_weights = ops.routing_weights(
            count,
            chosen,
            score,
            normalize=routing.norm_topk_prob,
            gain=routing.routed_scaling_factor,
            naive_score=naive_score,
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, groups = self.router(x), None
        if self.choose_groups:
            groups = self.choose_groups(logits, self.score_bias)
            self.launch.selected("groups", groups)
        picks = self.choose_experts(logits, self.score_bias, groups, self.group_of)
        self.launch.selected("experts", picks)
        return picks, self.routing_weights(logits, picks)


class SoftmaxRouter(Router):
    """The usual `Router`: the `chosen` likeliest of `count` experts, and their probabilities.

    With `normalize`, a token's probabilities are scaled to sum to 1.
    """

    def __init__(self, width: int, count: int, chosen: int, spec: Spec, *, normalize: bool) -> None:
        super().__init__(width, Routing(count, chosen, norm_topk_prob=normalize), spec)
