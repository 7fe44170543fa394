"""The mixture of experts: hash or learned routing, clamped SwiGLU, and one shared expert."""

from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.ops import GatedMlp, RoutedExperts
from zoo_core.ops.linear import linear
from zoo_core.ops.routing import routing_weights
from zoo_core.plugin import Cache, Checkpoint, Kernel, Launcher, Spec, Step, Stored, Tensors, matrix
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels import router


class MixtureOfExperts:
    def __init__(self, config: DeepseekV4Config, spec: Spec, hashed: bool) -> None:
        self.config, self.dtype, self.hashed = config, spec.dtype, hashed
        self.name = "hash" if hashed else "learned"
        sizes = (config.hidden_size, config.moe_intermediate_size)
        # The hyper-connection adds the residual.
        self.shared = GatedMlp(
            *sizes,
            spec,
            "shared",
            config.swiglu_limit,
            ("w1", "w3", "w2"),
            "fp8_e8m0",
            residual=False,
        )
        expert = replace(self.shared, storage="fp4")
        self.routed = RoutedExperts(expert, config.n_routed_experts, config.num_experts_per_tok)

    def layout(self, prefix: str) -> dict[str, Stored]:
        c, experts = self.config, self.config.n_routed_experts
        table = Stored(shape=(c.vocab_size, c.num_experts_per_tok), ids_below=experts)
        choice = {"tid2eid": table} if self.hashed else {"bias": Stored(shape=(experts,), std=0.1)}
        gate = {"weight": matrix(experts, c.hidden_size), **choice}
        return {
            **{f"{prefix}.gate.{name}": stored for name, stored in gate.items()},
            **self.shared.layout(f"{prefix}.shared_experts"),
            **self.routed.layout(f"{prefix}.experts"),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        if self.hashed:
            choice = checkpoint.read(f"{prefix}.gate.tid2eid", torch.int32)
        else:
            choice = checkpoint.read(f"{prefix}.gate.bias", torch.float32)[None]
        return {
            "router": checkpoint.read(f"{prefix}.gate.weight", self.dtype),
            "choice": choice,
            **self.shared.weights(checkpoint, f"{prefix}.shared_experts"),
            **self.routed.weights(checkpoint, f"{prefix}.experts"),
        }

    def kernels(self) -> dict[str, Kernel]:
        c = self.config
        choose = router.hashed_experts if self.hashed else router.choose_experts
        return {
            "router": linear(c.hidden_size, c.n_routed_experts, self.dtype),
            choose.__name__: choose(c),
            "routing_weights": routing_weights(
                c.n_routed_experts,
                c.num_experts_per_tok,
                router.sqrt_softplus,
                normalize=True,
                gain=c.routed_scaling_factor,
            ),
            **self.shared.kernels(),
            **self.routed.kernels(),
        }

    def caches(self) -> dict[str, Cache]:
        return {}

    def __call__(
        self, launch: Launcher, x: Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> Tensor:
        logits = launch("router", x, weights["router"])
        if self.hashed:
            picks = launch("hashed_experts", step.token_ids, weights["choice"])
        else:
            picks = launch("choose_experts", logits, weights["choice"])
            launch.selected("experts", picks)
        shares = launch("routing_weights", logits, picks)
        shared = self.shared.branch(launch, x, weights)
        return self.routed(launch, x, shared, picks, shares, weights)
