"""Blocks that families share: their stored tensors, kernels, caches and launches."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops import attention
from zoo_core.ops.int8 import int8_swiglu
from zoo_core.ops.linear import swiglu
from zoo_core.ops.projection import Operands, Projection
from zoo_core.ops.qkv import turn_heads, write_cache
from zoo_core.ops.rope import rope_angles
from zoo_core.plugin.config import GroupedQueryConfig, Spec
from zoo_core.plugin.layout import Checkpoint, Storage, Stored, matrix, scale
from zoo_core.plugin.step import Cache, Launcher, Step, Tensors


@dataclass(frozen=True)
class GroupedQueryAttention:
    """Causal attention with RoPE, and optionally an RMSNorm on each query and key head."""

    config: GroupedQueryConfig
    spec: Spec
    head_norm: bool = False

    @cached_property
    def _heads(self) -> tuple[int, int, int]:
        """This rank's query heads and KV heads, and their size."""
        config, ranks = self.config, self.spec.ranks
        heads = ranks.part(config.num_attention_heads, "num_attention_heads")
        return heads, ranks.part_or_copy(config.kv_heads, "num_key_value_heads"), config.head_size

    @cached_property
    def _qkv(self) -> Projection:
        heads, kv_heads, dim = self._heads
        outputs = (heads + 2 * kv_heads) * dim
        return Projection("qkv_proj", self.config.hidden_size, outputs, self.spec)

    @cached_property
    def _output(self) -> Projection:
        inputs = self.config.num_attention_heads * self.config.head_size
        return Projection("o_proj", inputs, self.config.hidden_size, self.spec, "inputs", True)

    def layout(self, prefix: str) -> dict[str, Stored]:
        c, width = self.config, self.config.hidden_size
        heads, kv_heads, dim = c.num_attention_heads, c.kv_heads, c.head_size
        stored = {
            "q_proj": matrix(heads * dim, width, "fp8"),
            "k_proj": matrix(kv_heads * dim, width, "fp8"),
            "v_proj": matrix(kv_heads * dim, width, "fp8"),
            "o_proj": matrix(width, heads * dim, "fp8"),
        }
        if self.head_norm:
            stored |= {"q_norm": scale(dim), "k_norm": scale(dim)}
        # Older checkpoints store RoPE's frequencies. As in transformers, the config decides them.
        stale = {f"{prefix}.rotary_emb.inv_freq": Stored(shape=(dim // 2,), optional=True)}
        return {f"{prefix}.{name}.weight": tensor for name, tensor in stored.items()} | stale

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        heads, kv_heads, dim = self._heads
        norms = torch.ones(heads + kv_heads, dim)
        if self.head_norm:
            q, k = (checkpoint.read(f"{prefix}.{n}_norm.weight", torch.float32) for n in "qk")
            norms = torch.cat([q.expand(heads, dim), k.expand(kv_heads, dim)])
        k, v, o = (
            checkpoint.read(f"{prefix}.{n}_proj.weight", self.spec.projection_dtype) for n in "kvo"
        )
        q = self._query_rows(checkpoint, prefix)
        share, most = self.spec.ranks.share, self.config.kv_heads
        qkv = torch.cat([share(q), share(k, parts=most), share(v, parts=most)])
        return {**self._qkv.weights(qkv), "head_norms": norms[None], **self._output.weights(o)}

    def _query_rows(self, checkpoint: Checkpoint, prefix: str) -> Tensor:
        return checkpoint.read(f"{prefix}.q_proj.weight", self.spec.projection_dtype)

    def kernels(self) -> dict[str, Kernel]:
        (heads, kv_heads, dim), dtype = self._heads, self.spec.dtype
        turned = self.config.rope.dim
        norm_eps = self.config.rms_norm_eps if self.head_norm else None
        return {
            **self._qkv.kernels(),
            "turn_heads": turn_heads(heads, kv_heads, dim, turned, norm_eps, dtype),
            "write_cache": write_cache(self._qkv.outputs, kv_heads * dim, dtype),
            **attention.attention_kernels(heads, kv_heads, dim, dim**-0.5, dtype),
            **self._output.kernels(),
        }

    def caches(self) -> dict[str, Cache]:
        _, kv_heads, dim = self._heads
        return dict.fromkeys(("keys", "values"), Cache(kv_heads * dim, self.spec.dtype))

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        """residual + attention(x)."""
        tokens, dim = x.shape[0], self._heads[2]
        qkv = self._qkv(launch, x, weights)
        angles, cached = rope_angles(self.config.rope, step), (caches["keys"], caches["values"])
        queries, keys = launch(
            "turn_heads", qkv.view(tokens, -1, dim), weights["head_norms"], angles
        )
        launch("write_cache", keys.view(tokens, -1), qkv, step.slots, *cached)
        heads = attention.attend(launch, queries, *cached, step).flatten(1)
        return self._output(launch, self._gated(launch, heads, x, weights), weights, residual)

    def _gated(self, launch: Launcher, heads: Tensor, x: Tensor, weights: Tensors) -> Tensor:
        return heads


@dataclass(frozen=True)
class GatedMlp:
    """down(silu(gate(x)) * up(x)). `name` starts the names of its kernels and weights."""

    width: int
    inner: int
    spec: Spec
    name: str = "mlp"
    limit: float | None = None
    """Clamps the gate from above, and the up projection on both sides."""
    stored_as: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    storage: Storage = "fp8"
    residual: bool = True
    """Whether it adds to a residual. If not, call `branch`."""

    @cached_property
    def _swiglu(self) -> Operands:
        return Operands(f"{self.name}_swiglu", self.width, self.spec)

    @cached_property
    def _down(self) -> Projection:
        sizes = (self.inner, self.width)
        return Projection(f"{self.name}_down", *sizes, self.spec, "inputs", self.residual)

    def layout(self, prefix: str) -> dict[str, Stored]:
        gate, up, down = (f"{prefix}.{name}.weight" for name in self.stored_as)
        return {
            gate: matrix(self.inner, self.width, self.storage),
            up: matrix(self.inner, self.width, self.storage),
            down: matrix(self.width, self.inner, self.storage),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        gate, up, down = (
            checkpoint.read(f"{prefix}.{name}.weight", self.spec.projection_dtype)
            for name in self.stored_as
        )
        return {
            **self._swiglu.loaded(f"{self.name}_gate", self.spec.ranks.share(gate)),
            **self._swiglu.loaded(f"{self.name}_up", self.spec.ranks.share(up)),
            **self._down.weights(down),
        }

    def kernels(self) -> dict[str, Kernel]:
        inner = self.spec.ranks.part(self.inner, "the MLP's intermediate size")
        build = int8_swiglu if self.spec.int8 else swiglu
        return {
            **self._swiglu.kernels(),
            self._swiglu.name: build(self.width, inner, self.spec.dtype, self.limit),
            **self._down.kernels(),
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
        """residual + mlp(x)."""
        return self.branch(launch, x, weights, residual)

    def branch(self, launch: Launcher, x: Tensor, weights: Tensors, *residual: Tensor) -> Tensor:
        operands = self._swiglu
        gate, up = (operands.of_weights(f"{self.name}_{n}", weights) for n in ("gate", "up"))
        inner = launch(operands.name, *operands.of_activations(launch, x), *gate, *up)
        return self._down(launch, inner, weights, *residual)
