"""Full attention with a gate on its output. `q_proj` holds each head's queries, then its gates."""

from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from zoo_core.ops import GroupedQueryAttention, Projection
from zoo_core.plugin import Checkpoint, Kernel, Launcher, Stored, Tensors, matrix
from zoo_qwen3_5.kernels.gates import output_gate


@dataclass(frozen=True)
class GatedAttention(GroupedQueryAttention):
    @cached_property
    def _gate(self) -> Projection:
        outputs = self.config.num_attention_heads * self.config.head_size
        return Projection("gate_proj", self.config.hidden_size, outputs, self.spec, "outputs")

    def layout(self, prefix: str) -> dict[str, Stored]:
        both = matrix(2 * self._gate.outputs, self._gate.inputs, "fp8")
        return super().layout(prefix) | {f"{prefix}.q_proj.weight": both}

    def _half(self, checkpoint: Checkpoint, prefix: str, half: int) -> Tensor:
        both = super()._query_rows(checkpoint, prefix)
        return both.view(-1, 2, self.config.head_size, both.shape[1])[:, half].flatten(0, 1)

    def _query_rows(self, checkpoint: Checkpoint, prefix: str) -> Tensor:
        return self._half(checkpoint, prefix, 0)

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        gates = self._gate.weights(self._half(checkpoint, prefix, 1))
        return super().weights(checkpoint, prefix) | gates

    def kernels(self) -> dict[str, Kernel]:
        heads, _, dim = self._heads
        gate = {**self._gate.kernels(), "output_gate": output_gate(heads * dim, self.spec.dtype)}
        return super().kernels() | gate

    def _gated(self, launch: Launcher, heads: Tensor, x: Tensor, weights: Tensors) -> Tensor:
        gated: Tensor = launch("output_gate", heads, self._gate(launch, x, weights))
        return gated
