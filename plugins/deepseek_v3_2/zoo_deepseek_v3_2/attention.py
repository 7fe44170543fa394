"""DeepSeek sparse attention: latent attention over the positions that an indexer selects."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.ops import Projection
from zoo_core.ops.linear import grouped_linear, linear
from zoo_core.ops.rope import pairs_to_halves, rope_angles
from zoo_core.ops.selection import attention_tile, select_keys, selection_kernels
from zoo_core.plugin import (
    Cache,
    Checkpoint,
    Kernel,
    Launcher,
    Spec,
    Step,
    Stored,
    Tensors,
    matrix,
    scale,
)
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.kernels import indexer, mla


@dataclass(frozen=True)
class Indexer:
    """Whole on every rank, and never in INT8: a small error here changes the selection."""

    config: DeepseekV32Config
    dtype: torch.dtype

    def layout(self, prefix: str) -> dict[str, Stored]:
        c = self.config
        return {
            f"{prefix}.wq_b.weight": matrix(
                c.index_n_heads * c.index_head_dim, c.q_lora_rank, "fp8"
            ),
            f"{prefix}.wk.weight": matrix(c.index_head_dim, c.hidden_size, "fp8"),
            f"{prefix}.k_norm.weight": scale(c.index_head_dim),
            f"{prefix}.k_norm.bias": Stored(shape=(c.index_head_dim,), std=0.3),
            f"{prefix}.weights_proj.weight": matrix(c.index_n_heads, c.hidden_size),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        return {
            "index_q_proj": checkpoint.read(f"{prefix}.wq_b.weight", self.dtype),
            "index_k_proj": checkpoint.read(f"{prefix}.wk.weight", self.dtype),
            "index_k_norm": checkpoint.read(f"{prefix}.k_norm.weight", torch.float32)[None],
            "index_k_bias": checkpoint.read(f"{prefix}.k_norm.bias", torch.float32)[None],
            "index_head_proj": checkpoint.read(f"{prefix}.weights_proj.weight", self.dtype),
        }

    def kernels(self) -> dict[str, Kernel]:
        c, dtype = self.config, self.dtype
        return {
            "index_k_proj": linear(c.hidden_size, c.index_head_dim, dtype),
            "index_keys": indexer.index_keys(c, dtype),
            "index_q_proj": linear(c.q_lora_rank, c.index_n_heads * c.index_head_dim, dtype),
            "index_queries": indexer.index_queries(c, dtype),
            "index_head_proj": linear(c.hidden_size, c.index_n_heads, dtype),
            **selection_kernels(c.index_n_heads, c.index_head_dim, c.index_topk, dtype),
        }

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        q_latent: Tensor,
        weights: Tensors,
        cache: Tensor,
        step: Step,
    ) -> Tensor:
        """[tokens, index_topk]: the positions that each token attends to."""
        c, angles = self.config, rope_angles(self.config.rope, step)
        keys = launch("index_k_proj", x, weights["index_k_proj"])
        norm = (weights["index_k_norm"], weights["index_k_bias"])
        launch("index_keys", keys, *norm, angles[:, 0], step.slots, cache)
        queries = launch("index_q_proj", q_latent, weights["index_q_proj"])
        queries = launch("index_queries", queries.view(len(x), c.index_n_heads, -1), angles)
        head_weights = launch("index_head_proj", x, weights["index_head_proj"])
        return select_keys(launch, queries, head_weights, cache, step, c.index_topk)


@dataclass(frozen=True)
class SparseLatentAttention:
    config: DeepseekV32Config
    spec: Spec

    @cached_property
    def _indexer(self) -> Indexer:
        return Indexer(self.config, self.spec.dtype)

    @cached_property
    def _projections(self) -> tuple[Projection, Projection, Projection]:
        """Down to the latents, up to the queries, and from the heads' values."""
        c, spec, heads = self.config, self.spec, self.config.num_attention_heads
        latents = c.q_lora_rank + c.kv_lora_rank + c.qk_rope_head_dim
        queries = heads * (c.qk_nope_head_dim + c.qk_rope_head_dim)
        return (
            Projection("mla_down", c.hidden_size, latents, spec),
            Projection("q_up", c.q_lora_rank, queries, spec, "outputs"),
            Projection("o_proj", heads * c.v_head_dim, c.hidden_size, spec, "inputs", True),
        )

    def layout(self, prefix: str) -> dict[str, Stored]:
        c, heads = self.config, self.config.num_attention_heads
        stored = {
            "q_a_proj": matrix(c.q_lora_rank, c.hidden_size, "fp8"),
            "q_a_layernorm": scale(c.q_lora_rank),
            "q_b_proj": matrix(
                heads * (c.qk_nope_head_dim + c.qk_rope_head_dim), c.q_lora_rank, "fp8"
            ),
            "kv_a_proj_with_mqa": matrix(c.kv_lora_rank + c.qk_rope_head_dim, c.hidden_size, "fp8"),
            "kv_a_layernorm": scale(c.kv_lora_rank),
            "kv_b_proj": matrix(heads * (c.qk_nope_head_dim + c.v_head_dim), c.kv_lora_rank, "fp8"),
            "o_proj": matrix(c.hidden_size, heads * c.v_head_dim, "fp8"),
        }
        own = {f"{prefix}.{name}.weight": tensor for name, tensor in stored.items()}
        return own | self._indexer.layout(f"{prefix}.indexer")

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        c, heads = self.config, self.config.num_attention_heads

        def read(name: str, dtype: torch.dtype = self.spec.projection_dtype) -> Tensor:
            return checkpoint.read(f"{prefix}.{name}.weight", dtype)

        # The model turns adjacent pairs. With the same reordering in queries and keys, turning
        # halves gives the same scores, and needs no gather.
        latents = torch.cat([read("q_a_proj"), read("kv_a_proj_with_mqa")])
        queries = read("q_b_proj").view(heads, -1, c.q_lora_rank)
        kv_up = read("kv_b_proj", self.spec.dtype).view(heads, -1, c.kv_lora_rank)
        kv_up, (down, q_up, output) = self.spec.ranks.share(kv_up), self._projections
        return {
            **down.weights(pairs_to_halves(latents, 0, c.qk_rope_head_dim)),
            "q_norm": read("q_a_layernorm", torch.float32)[None],
            "kv_norm": read("kv_a_layernorm", torch.float32)[None],
            **q_up.weights(pairs_to_halves(queries, 1, c.qk_rope_head_dim).flatten(0, 1)),
            "key_up": kv_up[:, : c.qk_nope_head_dim].mT.flatten(0, 1),
            "value_up": kv_up[:, c.qk_nope_head_dim :].flatten(0, 1),
            **output.weights(read("o_proj")),
            **self._indexer.weights(checkpoint, f"{prefix}.indexer"),
        }

    def kernels(self) -> dict[str, Kernel]:
        c, dtype, (down, q_up, output) = self.config, self.spec.dtype, self._projections
        heads = self.spec.ranks.part(c.num_attention_heads, "num_attention_heads")
        return {
            **down.kernels(),
            "mla_latents": mla.mla_latents(c, dtype),
            **q_up.kernels(),
            "mla_queries": mla.mla_queries(c, heads, dtype),
            **self._indexer.kernels(),
            "sparse_attention": mla.sparse_attention(c, heads, dtype),
            "value_up": grouped_linear(heads, c.kv_lora_rank, c.v_head_dim, dtype),
            **output.kernels(),
        }

    def caches(self) -> dict[str, Cache]:
        c = self.config
        return {
            "latents": Cache(c.kv_lora_rank + c.qk_rope_head_dim, self.spec.dtype),
            "index_keys": Cache(c.index_head_dim, self.spec.dtype),
        }

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        angles, cache = rope_angles(self.config.rope, step)[:, 0], caches["latents"]
        down, q_up, output = self._projections
        norms = (weights["q_norm"], weights["kv_norm"])
        q_latent = launch(
            "mla_latents", down(launch, x, weights), *norms, angles, step.slots, cache
        )
        queries = q_up(launch, q_latent, weights)
        queries = launch("mla_queries", queries, weights["key_up"], angles).view(-1, cache.shape[1])
        selected = self._indexer(launch, x, q_latent, weights, caches["index_keys"], step)
        paged = (cache, step.block_table, step.visible_keys())
        tile = attention_tile(self.config.index_topk, step.context)
        mixed = launch("sparse_attention", queries, *paged, selected, tile=tile)
        heads = launch("value_up", mixed.view(len(x), -1), weights["value_up"])
        return output(launch, heads, weights, residual)
