"""The mixture of experts: group-limited sigmoid routing, routed experts and a shared one."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.ops import GatedMlp, RoutedExperts
from zoo_core.ops.activations import sigmoid
from zoo_core.ops.linear import linear
from zoo_core.ops.routing import routing_weights
from zoo_core.plugin import Cache, Checkpoint, Kernel, Launcher, Spec, Step, Stored, Tensors, matrix
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.kernels import router


@dataclass(frozen=True)
class MixtureOfExperts:
    config: DeepseekV32Config
    spec: Spec

    @cached_property
    def _routed(self) -> RoutedExperts:
        c = self.config
        expert = GatedMlp(c.hidden_size, c.moe_intermediate_size, self.spec)
        return RoutedExperts(expert, c.n_routed_experts, c.num_experts_per_tok)

    @cached_property
    def _shared(self) -> GatedMlp:
        c = self.config
        return GatedMlp(
            c.hidden_size, c.moe_intermediate_size * c.n_shared_experts, self.spec, "shared"
        )

    def layout(self, prefix: str) -> dict[str, Stored]:
        experts = self.config.n_routed_experts
        return {
            f"{prefix}.gate.weight": matrix(experts, self.config.hidden_size),
            f"{prefix}.gate.e_score_correction_bias": Stored(shape=(experts,), std=0.1),
            **self._shared.layout(f"{prefix}.shared_experts"),
            **self._routed.layout(f"{prefix}.experts"),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        bias = checkpoint.read(f"{prefix}.gate.e_score_correction_bias", torch.float32)
        return {
            "router": checkpoint.read(f"{prefix}.gate.weight", self.spec.dtype),
            "router_bias": bias[None],
            "group_of": (torch.arange(len(bias)) // self.config.group_size).float()[None],
            **self._shared.weights(checkpoint, f"{prefix}.shared_experts"),
            **self._routed.weights(checkpoint, f"{prefix}.experts"),
        }

    def kernels(self) -> dict[str, Kernel]:
        c = self.config
        return {
            "router": linear(c.hidden_size, c.n_routed_experts, self.spec.dtype),
            "choose_groups": router.choose_groups(c),
            "choose_experts": router.choose_experts(c),
            "routing_weights": routing_weights(
                c.n_routed_experts,
                c.num_experts_per_tok,
                sigmoid,
                normalize=c.norm_topk_prob,
                gain=c.routed_scaling_factor,
            ),
            **self._shared.kernels(),
            **self._routed.kernels(),
        }

    def caches(self) -> dict[str, Cache]:
        return {}

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        logits, bias = launch("router", x, weights["router"]), weights["router_bias"]
        groups = launch("choose_groups", logits, bias)
        launch.selected("groups", groups)
        picks = launch("choose_experts", logits, bias, groups, weights["group_of"])
        launch.selected("experts", picks)
        shares = launch("routing_weights", logits, picks)
        base = self._shared(launch, x, residual, weights, caches, step)
        return self._routed(launch, x, base, picks, shares, weights)
