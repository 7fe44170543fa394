"""The mixture of experts: group-limited sigmoid routing, routed experts and a shared one."""

import torch
from torch import Tensor

from zoo_core.layers import GatedMLP, Linear, Module, RoutedExperts, weight
from zoo_core.ops.activations import sigmoid
from zoo_core.ops.routing import routing_weights
from zoo_core.plugin import Spec, Stored
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.kernels import router


class MixtureOfExperts(Module):
    def __init__(self, c: DeepseekV32Config, spec: Spec) -> None:
        width, inner = c.hidden_size, c.moe_intermediate_size
        count, chosen = c.n_routed_experts, c.num_experts_per_tok
        self.router = Linear(width, count, spec, w8a8=False).stored_as("gate")
        self.bias = weight({"gate.e_score_correction_bias": Stored(shape=(count,), std=0.1)})
        groups = torch.arange(count)[None] // c.group_size
        self.group_of = weight({}, prepare=groups.float)
        self.choose_groups = router.choose_groups(c)
        self.choose_experts = router.choose_experts(c)
        self.routing_weights = routing_weights(
            count,
            chosen,
            sigmoid,
            normalize=c.norm_topk_prob,
            gain=c.routed_scaling_factor,
            naive_score=torch.sigmoid,
        )
        shared = GatedMLP(width, inner * c.n_shared_experts, spec, reduce=False)
        self.shared = shared.stored_as("shared_experts")
        self.experts = RoutedExperts(width, inner, count, chosen, spec)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        logits = self.router(x)
        groups = self.choose_groups(logits, self.bias)
        self.launch.selected("groups", groups)
        picks = self.choose_experts(logits, self.bias, groups, self.group_of)
        self.launch.selected("experts", picks)
        weights = self.routing_weights(logits, picks)
        return self.experts(x, self.shared(x, residual), picks, weights)
