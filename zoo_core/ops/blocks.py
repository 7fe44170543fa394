"""Blocks that families share: their stored tensors, kernels, caches and launches."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo_core.checkpoint.config import GroupedQueryConfig
from zoo_core.checkpoint.layout import Storage, Stored, matrix, scale
from zoo_core.checkpoint.reader import Checkpoint
from zoo_core.graph.call import Kernel
from zoo_core.ops import attention
from zoo_core.ops.linear import linear, linear_residual, swiglu
from zoo_core.ops.qkv import rope_and_cache
from zoo_core.ops.rope import rope_angles
from zoo_core.step import Cache, Launcher, Step, Tensors


@dataclass(frozen=True)
class GroupedQueryAttention:
    """Causal attention with RoPE, and optionally an RMSNorm on each query and key head."""

    config: GroupedQueryConfig
    dtype: torch.dtype
    head_norm: bool = False

    @property
    def _heads(self) -> tuple[int, int, int]:
        return self.config.num_attention_heads, self.config.kv_heads, self.config.head_size

    def layout(self, prefix: str) -> dict[str, Stored]:
        (heads, kv_heads, dim), width = self._heads, self.config.hidden_size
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
        return {
            "qkv_proj": checkpoint.stack([f"{prefix}.{n}_proj.weight" for n in "qkv"], self.dtype),
            "head_norms": norms[None],
            "o_proj": checkpoint.read(f"{prefix}.o_proj.weight", self.dtype),
        }

    def kernels(self) -> dict[str, Kernel]:
        (heads, kv_heads, dim), width, dtype = self._heads, self.config.hidden_size, self.dtype
        norm_eps = self.config.rms_norm_eps if self.head_norm else None
        shape = (heads, kv_heads, dim, dim**-0.5, dtype)
        return {
            "qkv_proj": linear(width, (heads + 2 * kv_heads) * dim, dtype),
            "rope_and_cache": rope_and_cache(heads, kv_heads, dim, norm_eps, dtype),
            "prefill_attention": attention.prefill_attention(*shape),
            "decode_attention": attention.decode_attention(*shape),
            "o_proj": linear_residual(heads * dim, width, dtype),
        }

    def caches(self) -> dict[str, Cache]:
        _, kv_heads, dim = self._heads
        return dict.fromkeys(("keys", "values"), Cache(kv_heads * dim, self.dtype))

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
        tokens, dim = len(x), self.config.head_size
        qkv = launch("qkv_proj", x, weights["qkv_proj"]).view(tokens, -1, dim)
        angles, cached = rope_angles(self.config.rope, step), (caches["keys"], caches["values"])
        queries = launch("rope_and_cache", qkv, weights["head_norms"], angles, step.slots, *cached)
        heads = launch.blank(queries.shape, self.dtype)
        paged = (*cached, step.block_table)
        if len(tiles := step.prefill_tiles(attention.PREFILL_TOKENS)):
            mask = attention.causal_mask(step.device)
            launch("prefill_attention", queries.flatten(1), *paged, tiles, mask, heads.flatten(1))
        if len(tiles := step.decode_tiles):
            launch(
                "decode_attention",
                queries.view(-1, dim),
                *paged,
                tiles,
                heads.view(-1, dim),
                tile_keys=attention.decode_tile_keys(step.context),
            )
        output: Tensor = launch("o_proj", heads.flatten(1), weights["o_proj"], residual)
        return output


@dataclass(frozen=True)
class GatedMlp:
    """down(silu(gate(x)) * up(x)). `name` starts the names of its kernels and weights."""

    width: int
    inner: int
    dtype: torch.dtype
    name: str = "mlp"
    limit: float | None = None
    """Clamps the gate from above, and the up projection on both sides."""
    stored_as: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    storage: Storage = "fp8"

    def layout(self, prefix: str) -> dict[str, Stored]:
        gate, up, down = (f"{prefix}.{name}.weight" for name in self.stored_as)
        return {
            gate: matrix(self.inner, self.width, self.storage),
            up: matrix(self.inner, self.width, self.storage),
            down: matrix(self.width, self.inner, self.storage),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        return {
            f"{self.name}_{part}": checkpoint.read(f"{prefix}.{stored}.weight", self.dtype)
            for part, stored in zip(("gate", "up", "down"), self.stored_as, strict=True)
        }

    def kernels(self) -> dict[str, Kernel]:
        return {
            f"{self.name}_swiglu": swiglu(self.width, self.inner, self.dtype, self.limit),
            f"{self.name}_down": linear_residual(self.inner, self.width, self.dtype),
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
        inner = self.activations(launch, x, weights)
        output: Tensor = launch(f"{self.name}_down", inner, weights[f"{self.name}_down"], residual)
        return output

    def activations(self, launch: Launcher, x: Tensor, weights: Tensors) -> Tensor:
        gate, up = weights[f"{self.name}_gate"], weights[f"{self.name}_up"]
        inner: Tensor = launch(f"{self.name}_swiglu", x, gate, up)
        return inner
