"""The mixture of experts: hash or learned routing, clamped SwiGLU, and one shared expert."""

from typing import Any

import torch
from torch import Tensor

from zoo_core.layers import GatedMLP, Linear, Module, RoutedExperts, weight
from zoo_core.ops.routing import routing_weights
from zoo_core.plugin import Spec, Stored
from zoo_deepseek_v4.config import FP8, DeepseekV4Config
from zoo_deepseek_v4.kernels import router


class MixtureOfExperts(Module):
    def __init__(self, c: DeepseekV4Config, spec: Spec, hashed: bool) -> None:
        sizes = c.hidden_size, c.moe_intermediate_size
        self.hashed, count, chosen = hashed, c.n_routed_experts, c.num_experts_per_tok
        self.router = Linear(c.hidden_size, count, spec, w8a8=False).stored_as("gate")
        if hashed:
            table = Stored(shape=(c.vocab_size, chosen), ids_below=count)
            self.tid2eid = weight({"gate.tid2eid": table}, torch.int32)
            self.hashed_experts = router.hashed_experts(c)
        else:
            self.bias = weight({"gate.bias": Stored(shape=(count,), std=0.1)})
            self.choose_experts = router.choose_experts(c)
        self.routing_weights = routing_weights(
            count,
            chosen,
            router.sqrt_softplus,
            normalize=True,
            gain=c.routed_scaling_factor,
            naive_score=router.naive_sqrt_softplus,
        )
        alike: dict[str, Any] = {"limit": c.swiglu_limit, "names": ("w1", "w3", "w2")}
        shared = GatedMLP(*sizes, spec, residual=False, reduce=False, storage=FP8, **alike)
        self.shared = shared.stored_as("shared_experts")
        self.experts = RoutedExperts(*sizes, count, chosen, spec, storage="fp4", **alike)

    def forward(self, x: Tensor) -> Tensor:
        logits = self.router(x)
        if self.hashed:
            picks = self.hashed_experts(self.step.token_ids, self.tid2eid)
        else:
            picks = self.choose_experts(logits, self.bias)
            self.launch.selected("experts", picks)
        weights = self.routing_weights(logits, picks)
        return self.experts(x, self.shared(x), picks, weights)
