"""The usual router of a mixture of experts."""

from torch import Tensor

from zoo_core.layers.linear import Linear
from zoo_core.layers.module import Module
from zoo_core.ops.routing import naive_softmax, routing_weights, softmax, top_experts
from zoo_core.plugin import Spec


class SoftmaxRouter(Module):
    """x -> each token's `chosen` likeliest of `count` experts, and their probabilities.

    With `normalize`, a token's probabilities are scaled to sum to 1. It reports the choice as
    "experts", and `RoutedExperts` takes both results.
    """

    def __init__(self, width: int, count: int, chosen: int, spec: Spec, *, normalize: bool) -> None:
        self.router = Linear(width, count, spec, w8a8=False).stored_as("")
        self.choose_experts = top_experts(count, chosen)
        self.routing_weights = routing_weights(
            count, chosen, softmax, normalize=normalize, gain=1.0, naive_score=naive_softmax
        )

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.router(x)
        picks = self.choose_experts(logits)
        self.launch.selected("experts", picks)
        return picks, self.routing_weights(logits, picks)
