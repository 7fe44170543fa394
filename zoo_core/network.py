"""One model on one platform: the plugin's hooks, put together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zoo_core.checkpoint.config import Spec
from zoo_core.checkpoint.layout import Layout, Part
from zoo_core.checkpoint.reader import Checkpoint, SafetensorsCheckpoint
from zoo_core.errors import ZooError
from zoo_core.launcher import BoundKernels
from zoo_core.platforms import Platform
from zoo_core.registry import Plugin
from zoo_core.runner import Runner
from zoo_core.step import Chunk, Step, Tensors

_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


class Network:
    def __init__(
        self,
        plugin: Plugin,
        config: Mapping[str, Any],
        dtype: str,
        platform: Platform,
        speculative: str | None = None,
    ) -> None:
        if dtype not in _DTYPES:
            raise ZooError(f"unknown dtype {dtype!r}: choose {' or '.join(_DTYPES)}")
        if speculative not in (None, "mtp"):
            raise ZooError(f"unknown speculative method {speculative!r}: the only one is mtp")
        self.plugin = plugin
        self.platform = platform
        self.spec = Spec(config, _DTYPES[dtype], drafting=speculative is not None)
        self.layout: Layout = plugin.call("checkpoint_layout", spec=self.spec)
        self.launch = BoundKernels(plugin.call("build_kernels", spec=self.spec), platform)
        self.runner: Runner = plugin.call("runner_for", spec=self.spec, launch=self.launch)
        self.config = self.runner.config
        self.layers = range(self.config.num_hidden_layers)
        if self.spec.drafting and not self.runner.can_draft:
            raise ZooError(
                f"--speculative mtp needs an MTP layer, and this {config.get('model_type')} "
                "model's config.json declares none that its plugin can run"
            )
        self.draft_layer = len(self.layers) if self.spec.drafting else None
        self.all_layers = range(len(self.layers) + self.spec.drafting)

    def open(self, folder: Path, *, streaming: bool = False) -> Checkpoint:
        try:
            return SafetensorsCheckpoint(folder, self.layout, self.config.fp8_block, streaming)
        except ZooError as error:
            if not self.spec.drafting:
                raise
            # If it opens without the draft layer, then that is what is wrong with it.
            layout = self.plugin.call("checkpoint_layout", spec=replace(self.spec, drafting=False))
            SafetensorsCheckpoint(folder, layout, self.config.fp8_block)
            raise ZooError(f"--speculative mtp needs the MTP weights, but {error}") from error

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        loaded = self.plugin.call("load_weights", spec=self.spec, checkpoint=checkpoint, part=part)
        place = self.platform.place
        return {name: place(v) if torch.is_tensor(v) else v for name, v in loaded.items()}

    def new_caches(self, layer: int, pages: int, sequences: int) -> Tensors:
        caches = self.runner.caches(layer).items()
        return {
            name: self.platform.blank(cache.shape(pages, sequences), cache.dtype)
            for name, cache in caches
        }

    def cache_bytes(self, pages: int, sequences: int) -> int:
        caches = (
            cache for layer in self.all_layers for cache in self.runner.caches(layer).values()
        )
        return sum(
            torch.Size(cache.shape(pages, sequences)).numel() * cache.dtype.itemsize
            for cache in caches
        )

    def step(self, chunks: Sequence[Chunk]) -> Step:
        return Step(chunks, self.platform.device)

    def run_layer(
        self, layer: int, hidden: torch.Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> torch.Tensor:
        for stage in self.runner.stages(layer).values():
            hidden = stage(hidden, weights, caches, step)
        return hidden

    def layers_by_kind(self) -> dict[str, list[int]]:
        kinds: dict[str, list[int]] = {}
        for layer in self.all_layers:
            kinds.setdefault(self.runner.layer_kind(layer), []).append(layer)
        return kinds
