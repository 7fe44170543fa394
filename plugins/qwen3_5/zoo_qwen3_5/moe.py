"""The mixture of experts: softmax routing, routed experts, and a shared one behind a gate."""

from torch import Tensor

from zoo_core.layers import GatedMLP, Linear, Module, RoutedExperts, SoftmaxRouter
from zoo_core.plugin import Spec
from zoo_qwen3_5.config import Qwen35MoeConfig
from zoo_qwen3_5.kernels.shared_expert import add_shared_expert


class MixtureOfExperts(Module):
    def __init__(self, c: Qwen35MoeConfig, spec: Spec) -> None:
        width, count, chosen = c.hidden_size, c.num_experts, c.num_experts_per_tok
        self.ranks = spec.ranks
        self.gate = SoftmaxRouter(width, count, chosen, spec, normalize=True)
        self.experts = RoutedExperts(width, c.moe_intermediate_size, count, chosen, spec)
        inner = c.shared_expert_intermediate_size
        shared = GatedMLP(width, inner, spec, residual=False, reduce=False)
        self.shared = shared.stored_as("shared_expert")
        self.shared_expert_gate = Linear(width, 1, spec, w8a8=False)
        self.add_shared_expert = add_shared_expert(width)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        picks, weights = self.gate(x)
        shared, gates = self.shared(x), self.shared_expert_gate(x)
        base = self.add_shared_expert(shared, gates, self.ranks.on_first(residual))
        return self.experts(x, base, picks, weights)
