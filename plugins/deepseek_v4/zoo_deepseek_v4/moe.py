"""The mixture of experts: hash or learned routing, clamped SwiGLU, and one shared expert."""

from typing import Any

import torch
from torch import Tensor

from zoo_core.layers import GatedMLP, Module, RoutedExperts, Router, weight
from zoo_core.ops.routing import Routing
from zoo_core.plugin import Spec, Stored
from zoo_deepseek_v4.config import FP8, DeepseekV4Config
from zoo_deepseek_v4.kernels.router import hashed_experts


class HashRouter(Router):
    """A table of token ids makes the choice, and the scores only weigh it."""

    def __init__(self, c: DeepseekV4Config, routing: Routing, spec: Spec) -> None:
        super().__init__(c.hidden_size, routing, spec)
        del self.choose_experts
        table = Stored(shape=(c.vocab_size, c.num_experts_per_tok), ids_below=c.n_routed_experts)
        self.tid2eid = weight(table, torch.int32)
        self.hashed_experts = hashed_experts(c)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, picks = self.router(x), self.hashed_experts(self.step.token_ids, self.tid2eid)
        return picks, self.routing_weights(logits, picks)


class MixtureOfExperts(Module):
    def __init__(self, c: DeepseekV4Config, spec: Spec, hashed: bool) -> None:
        sizes = c.hidden_size, c.moe_intermediate_size
        count, chosen = c.n_routed_experts, c.num_experts_per_tok
        routing = Routing(count, chosen, "sqrtsoftplus", True, c.routed_scaling_factor)
        self.gate: Router
        if hashed:
            self.gate = HashRouter(c, routing, spec)
        else:
            self.gate = Router(c.hidden_size, routing, spec, score_bias="bias")
        alike: dict[str, Any] = {"limit": c.swiglu_limit, "names": ("w1", "w3", "w2")}
        shared = GatedMLP(*sizes, spec, residual=False, reduce=False, storage=FP8, **alike)
        self.shared = shared.stored_as("shared_experts")
        self.experts = RoutedExperts(*sizes, count, chosen, spec, storage="fp4", **alike)

    def forward(self, x: Tensor) -> Tensor:
        picks, weights = self.gate(x)
        return self.experts(x, self.shared(x), picks, weights)
