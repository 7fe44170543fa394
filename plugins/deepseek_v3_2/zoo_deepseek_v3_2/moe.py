"""The mixture of experts: group-limited sigmoid routing, routed experts and a shared one."""

from torch import Tensor

from zoo_core.layers import GatedMLP, Module, RoutedExperts, Router
from zoo_core.plugin import Spec
from zoo_deepseek_v3_2.config import DeepseekConfig


class MixtureOfExperts(Module):
    def __init__(self, c: DeepseekConfig, spec: Spec) -> None:
        width, inner = c.hidden_size, c.moe_intermediate_size
        self.gate = Router(width, c.routing, spec, score_bias="e_score_correction_bias")
        shared = GatedMLP(width, inner * c.n_shared_experts, spec, reduce=False)
        self.shared = shared.stored_as("shared_experts")
        self.experts = RoutedExperts(width, inner, c.n_routed_experts, c.num_experts_per_tok, spec)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        picks, weights = self.gate(x)
        return self.experts(x, self.shared(x, residual), picks, weights)
