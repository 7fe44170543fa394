"""The three kinds of attention: a window alone, or with selected entries, or with all of them."""

from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.ops import Projection
from zoo_core.ops.kv_cache import store_rows
from zoo_core.ops.linear import grouped_linear
from zoo_core.ops.norm import rms_norm
from zoo_core.ops.rope import inverse_rope_angles, pairs_to_halves, rope_angles
from zoo_core.ops.selection import gather_tile
from zoo_core.ops.tiles import round_up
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
from zoo_deepseek_v4.compressor import Compressor, Indexer
from zoo_deepseek_v4.config import HEAVY, SLIDING, SPARSE, Attention, DeepseekV4Config
from zoo_deepseek_v4.kernels.attention import compressed_attention, window_attention
from zoo_deepseek_v4.kernels.heads import turned_keys, turned_queries
from zoo_deepseek_v4.rings import WindowRing

_HEAVY_TILE = 64  # entries: 8,192 tokens at the published ratio


class WindowedAttention:
    def __init__(self, config: DeepseekV4Config, spec: Spec, kind: Attention) -> None:
        c, dtype = config, spec.dtype
        self.config, self.spec, self.dtype, self.kind = config, spec, dtype, kind
        self.name = {SLIDING: "window", SPARSE: "sparse", HEAVY: "heavy"}[kind]
        self.ring = WindowRing(config.sliding_window)
        self.indexer = Indexer(config, dtype) if kind == SPARSE else None
        self.compressor = (
            None if kind == SLIDING else Compressor(config, dtype, kind, config.head_dim, self.name)
        )
        self._group_width = config.num_attention_heads * config.head_dim // config.o_groups
        self._groups = spec.ranks.part_or_copy(c.o_groups, "o_groups")
        self._heads = self._groups * c.num_attention_heads // c.o_groups
        # Ranks that keep copies of one group's heads each make a part of its outputs.
        outputs = spec.ranks.part(c.o_groups * c.o_lora_rank, "o_groups times o_lora_rank")
        self._group_outputs = outputs // self._groups
        self._q_down = Projection("q_down", c.hidden_size, c.q_lora_rank, spec)
        self._q_up = Projection("q_up", c.q_lora_rank, self._heads * c.head_dim, spec)
        self._kv_proj = Projection("kv_proj", c.hidden_size, c.head_dim, spec)
        self._o_up = Projection("o_up", c.o_groups * c.o_lora_rank, c.hidden_size, spec, "inputs")

    def _helpers(self) -> dict[str, Compressor | Indexer]:
        helpers = {"compressor": self.compressor, "indexer": self.indexer}
        return {name: helper for name, helper in helpers.items() if helper}

    def layout(self, prefix: str) -> dict[str, Stored]:
        c, ranks = self.config, self.config.o_groups * self.config.o_lora_rank
        projections = {
            "wq_a": (c.q_lora_rank, c.hidden_size),
            "wq_b": (c.num_attention_heads * c.head_dim, c.q_lora_rank),
            "wkv": (c.head_dim, c.hidden_size),
            "wo_a": (ranks, self._group_width),
            "wo_b": (c.hidden_size, ranks),
        }
        saved_name = f"model.{prefix}.norm.weight"  # as transformers saves it
        layout = {
            **{
                f"{prefix}.{n}.weight": matrix(*size, "fp8_e8m0") for n, size in projections.items()
            },
            f"{prefix}.q_norm.weight": scale(c.q_lora_rank),
            f"{prefix}.kv_norm.weight": replace(scale(c.head_dim), aliases=(saved_name,)),
            f"{prefix}.attn_sink": Stored(shape=(c.num_attention_heads,)),
        }
        for name, helper in self._helpers().items():
            layout |= helper.layout(f"{prefix}.{name}")
        return layout

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        c, share = self.config, self.spec.ranks.share

        def read(name: str, dtype: torch.dtype = self.spec.projection_dtype) -> Tensor:
            return checkpoint.read(f"{prefix}.{name}.weight", dtype)

        # The model turns adjacent pairs. The same reordering on every side of a head lets the
        # kernels turn halves, which needs no gather.
        def halves(tensor: Tensor, *rest: int) -> Tensor:
            by_head = tensor.view(-1, c.head_dim, *rest)
            return pairs_to_halves(by_head, 1, c.qk_rope_head_dim).view_as(tensor)

        sinks = checkpoint.read(f"{prefix}.attn_sink", torch.float32)
        weights = {
            **self._q_down.weights(read("wq_a")),
            "q_norm": read("q_norm", torch.float32)[None],
            **self._q_up.weights(halves(share(read("wq_b"), parts=c.o_groups), c.q_lora_rank)),
            **self._kv_proj.weights(halves(read("wkv"), c.hidden_size)),
            "kv_norm": halves(read("kv_norm", torch.float32))[None],
            "sinks": share(sinks, parts=c.o_groups)[:, None],
            "o_down": halves(share(read("wo_a", self.dtype))),
            **self._o_up.weights(read("wo_b")),
        }
        for name, helper in self._helpers().items():
            weights |= helper.weights(checkpoint, f"{prefix}.{name}")
        return weights

    def kernels(self) -> dict[str, Kernel]:
        c, dtype, heads = self.config, self.dtype, self._heads
        if self.compressor:
            tile = gather_tile(c.index_topk) if self.indexer else _HEAVY_TILE
            attention = compressed_attention(c, heads, self.compressor.ring.ratio, tile, dtype)
        else:
            attention = window_attention(c, heads, dtype)
        kernels = {
            **self._q_down.kernels(),
            "q_norm": rms_norm(c.q_lora_rank, c.rms_norm_eps, dtype),
            **self._q_up.kernels(),
            "queries": turned_queries(heads, c.head_dim, c.qk_rope_head_dim, c.rms_norm_eps, dtype),
            **self._kv_proj.kernels(),
            "keys": turned_keys(c, dtype),
            "window_store": store_rows(c.head_dim, dtype),
            f"{self.name}_attention": attention,
            "o_down": grouped_linear(self._groups, self._group_width, self._group_outputs, dtype),
            **self._o_up.kernels(),
        }
        for helper in self._helpers().values():
            kernels |= helper.kernels()
        return kernels

    def caches(self) -> dict[str, Cache]:
        caches = {
            "window": Cache(self.config.head_dim, self.dtype, rows_per_sequence=self.ring.rows)
        }
        for helper in self._helpers().values():
            caches |= helper.caches()
        return caches

    def __call__(
        self, launch: Launcher, x: Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> Tensor:
        c, rope, ring = self.config, self.config.rope(self.kind), caches["window"]
        angles, back = rope_angles(rope, step), inverse_rope_angles(rope, step)[:, 0]
        q_latent = launch("q_norm", self._q_down(launch, x, weights), weights["q_norm"])
        queries = self._q_up(launch, q_latent, weights).view(len(x), -1, c.head_dim)
        queries = launch("queries", queries, angles).flatten(0, 1)
        keys = launch("keys", self._kv_proj(launch, x, weights), weights["kv_norm"], angles[:, 0])
        entries: tuple[Tensor, ...] = ()
        ratio, most = 1, 0
        if self.compressor:
            ratio, cache = (
                self.compressor.ring.ratio,
                self.compressor(launch, x, weights, caches, step),
            )
            if self.indexer:
                selected, most = (
                    self.indexer(launch, x, q_latent, weights, caches, step),
                    c.index_topk,
                )
            else:
                selected, most = _every_entry(step, ratio), step.context
            entries = (cache, step.block_table, selected)
        heads = launch.blank(queries.shape, self.dtype)
        plan = step.derived((self.ring, ratio, most), lambda: self.ring.plan(step, ratio, most))
        for moves, tokens in plan:
            launch("window_store", keys, moves, ring)
            launch(
                f"{self.name}_attention",
                queries,
                ring,
                tokens,
                weights["sinks"],
                back,
                *entries,
                heads,
            )
        grouped = launch("o_down", heads.view(len(x), -1), weights["o_down"])
        return self._o_up(launch, grouped, weights)


def _every_entry(step: Step, ratio: int) -> Tensor:
    """Each token's visible entries in order, padded to whole tiles with its last."""

    def make() -> Tensor:
        last = (step.visible_keys(ratio)[:, 1:] - 1).clamp(min=0)
        return step.table(range(round_up(step.context // ratio + 1, _HEAVY_TILE))).minimum(last)

    return step.derived(("every entry", ratio), make)
