"""The compressors, and the indexer that selects among their entries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo_core.ops.kv_cache import store_rows
from zoo_core.ops.linear import linear
from zoo_core.ops.rope import pairs_to_halves, rope_angles, rope_table
from zoo_core.ops.selection import select_keys, selection_kernels
from zoo_core.plugin import (
    Cache,
    Checkpoint,
    Kernel,
    Launcher,
    Step,
    Stored,
    Tensors,
    matrix,
    scale,
)
from zoo_deepseek_v4.config import SPARSE, Attention, DeepseekV4Config
from zoo_deepseek_v4.kernels.compress import compress
from zoo_deepseek_v4.kernels.heads import turned_queries
from zoo_deepseek_v4.rings import GroupRing


@dataclass(frozen=True)
class Compressor:
    """Keeps the open group's values and gates in a ring, and finished entries in pages."""

    config: DeepseekV4Config
    dtype: torch.dtype
    kind: Attention
    dim: int
    name: str

    @property
    def ring(self) -> GroupRing:
        return GroupRing(self.config.compress_rates[self.kind], overlap=self.kind == SPARSE)

    @property
    def _width(self) -> int:
        return self.dim * (1 + self.ring.overlap)

    def layout(self, prefix: str) -> dict[str, Stored]:
        return {
            f"{prefix}.wkv.weight": matrix(self._width, self.config.hidden_size),
            f"{prefix}.wgate.weight": matrix(self._width, self.config.hidden_size),
            f"{prefix}.ape": Stored(shape=(self.ring.ratio, self._width)),
            f"{prefix}.norm.weight": scale(self.dim),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        def halves(tensor: Tensor, *rest: int) -> Tensor:
            return pairs_to_halves(
                tensor.view(-1, self.dim, *rest), 1, self.config.qk_rope_head_dim
            )

        both = checkpoint.stack([f"{prefix}.wkv.weight", f"{prefix}.wgate.weight"], self.dtype)
        bias = checkpoint.read(f"{prefix}.ape", torch.float32)
        return {
            f"{self.name}_proj": halves(both, both.shape[1]).view_as(both),
            f"{self.name}_bias": halves(bias).view_as(bias),
            f"{self.name}_norm": halves(checkpoint.read(f"{prefix}.norm.weight", torch.float32)),
        }

    def kernels(self) -> dict[str, Kernel]:
        config, ring = self.config, self.ring
        return {
            f"{self.name}_proj": linear(config.hidden_size, 2 * self._width, self.dtype),
            f"{self.name}_store": store_rows(2 * self._width, torch.float32),
            f"{self.name}_compress": compress(
                config, self.dim, ring.ratio, ring.overlap, self.dtype
            ),
        }

    def caches(self) -> dict[str, Cache]:
        return {
            f"{self.name}_ring": Cache(
                2 * self._width, torch.float32, rows_per_sequence=self.ring.rows
            ),
            self.name: Cache(self.dim, self.dtype, tokens_per_row=self.ring.ratio),
        }

    def __call__(
        self, launch: Launcher, x: Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> Tensor:
        """Add the entries that the step completes. Returns the paged cache."""
        name, ring = self.name, caches[f"{self.name}_ring"]
        cache: Tensor = caches[name]
        projected = launch(f"{name}_proj", x, weights[f"{name}_proj"])
        learned = (weights[f"{name}_bias"], weights[f"{name}_norm"])
        for moves, entries, firsts in step.derived(self.ring, lambda: self.ring.plan(step)):
            launch(f"{name}_store", projected, moves, ring)
            if len(entries):
                angles = rope_table(self.config.rope(self.kind), step)[firsts, 0]
                launch(f"{name}_compress", ring, entries, *learned, angles, cache)
        return cache


@dataclass(frozen=True)
class Indexer:
    config: DeepseekV4Config
    dtype: torch.dtype

    @property
    def _keys(self) -> Compressor:
        return Compressor(self.config, self.dtype, SPARSE, self.config.index_head_dim, "index")

    def layout(self, prefix: str) -> dict[str, Stored]:
        c = self.config
        queries = matrix(c.index_n_heads * c.index_head_dim, c.q_lora_rank, "fp8_e8m0")
        return {
            f"{prefix}.wq_b.weight": queries,
            f"{prefix}.weights_proj.weight": matrix(c.index_n_heads, c.hidden_size),
            **self._keys.layout(f"{prefix}.compressor"),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        c = self.config
        queries = checkpoint.read(f"{prefix}.wq_b.weight", self.dtype)
        by_head = queries.view(c.index_n_heads, c.index_head_dim, -1)
        return {
            "index_q_proj": pairs_to_halves(by_head, 1, c.qk_rope_head_dim).view_as(queries),
            "index_head_proj": checkpoint.read(f"{prefix}.weights_proj.weight", self.dtype),
            **self._keys.weights(checkpoint, f"{prefix}.compressor"),
        }

    def kernels(self) -> dict[str, Kernel]:
        c, dtype = self.config, self.dtype
        heads, dim = c.index_n_heads, c.index_head_dim
        return {
            **self._keys.kernels(),
            "index_q_proj": linear(c.q_lora_rank, heads * dim, dtype),
            "index_queries": turned_queries(heads, dim, c.qk_rope_head_dim, None, dtype),
            "index_head_proj": linear(c.hidden_size, heads, dtype),
            **selection_kernels(heads, dim, c.index_topk, dtype, self._keys.ring.ratio),
        }

    def caches(self) -> dict[str, Cache]:
        return self._keys.caches()

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        q_latent: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        """The entries that each token attends to, best first."""
        c, keys = self.config, self._keys(launch, x, weights, caches, step)
        queries = launch("index_q_proj", q_latent, weights["index_q_proj"])
        by_head = queries.view(len(x), c.index_n_heads, -1)
        queries = launch("index_queries", by_head, rope_angles(c.rope(SPARSE), step))
        head_weights = launch("index_head_proj", x, weights["index_head_proj"])
        ratio = self._keys.ring.ratio
        return select_keys(launch, queries, head_weights, keys, step, c.index_topk, ratio)
