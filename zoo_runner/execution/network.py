"""One model on one platform: the plugin's hooks, put together."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from zoo_ascend.platforms import Platform
from zoo_core.discovery.registry import Plugin
from zoo_core.errors import ZooError
from zoo_core.plugin.config import Spec
from zoo_core.plugin.layout import Checkpoint, Layout, Part
from zoo_core.plugin.quantization import is_int8
from zoo_core.plugin.ranks import Groups, Ranks
from zoo_core.plugin.runner import Runner, Stage
from zoo_core.plugin.step import Chunk, Step, Tensors
from zoo_runner.checkpoint.reader import SafetensorsCheckpoint, ShapesOnly
from zoo_runner.execution.build import DTYPES, Build
from zoo_runner.execution.kernels import kernels_of
from zoo_runner.execution.launcher import BoundKernels


class Network:
    """A plugin's model, built for one config and bound to a platform.

    It has the layout, the kernels and the runner. It makes weights and caches on request, and
    keeps none of them.
    """

    spec: Spec
    layout: Layout

    def __init__(
        self,
        plugin: Plugin,
        config: Mapping[str, Any],
        build: Build,
        platform: Platform,
        ranks: Ranks | None = None,
        like: "Network | None" = None,
    ) -> None:
        """Without `ranks` it is the first of the build's, with no others to talk to."""
        build.require_support(plugin)
        self.plugin = plugin
        self.build = build
        self.platform = platform
        ranks = ranks or Ranks(0, build.tensor_parallel_size)
        if ranks.groups.count != build.data_parallel_size:
            ranks = replace(ranks, groups=Groups(0, build.data_parallel_size))
        if like:
            self.spec, self.layout = like.spec, like.layout
            kernels, tiles = like.launch.kernels, like.launch.tiles
        else:
            int8 = build.quantization is not None or is_int8(config)
            drafting = build.speculative is not None
            self.spec = Spec(config, DTYPES[build.dtype], drafting, int8, ranks)
            self.layout = plugin.call("checkpoint_layout", spec=self.spec)
            kernels, tiles = kernels_of(plugin, self.spec)
        self.launch: BoundKernels = BoundKernels(kernels, platform, tiles)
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
        self.ends: list[Part] = ["embedding", "head"]
        if self.spec.drafting:
            self.ends += ["draft", "draft_head"]

    def on(self, platform: Platform) -> "Network":
        """This rank's model on another platform, with the same spec and kernels."""
        return Network(self.plugin, self.spec.config, self.build, platform, like=self)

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

    def end_weights(self, checkpoint: Checkpoint) -> dict[Part, Tensors]:
        """The embedding's and the heads'. A tensor that they share goes to the device once."""
        loaded = {
            part: self.plugin.call("load_weights", spec=self.spec, checkpoint=checkpoint, part=part)
            for part in self.ends
        }
        distinct = {id(v): v for held in loaded.values() for v in held.values()}
        placed = {
            n: self.platform.place(v) if torch.is_tensor(v) else v for n, v in distinct.items()
        }
        return {part: {k: placed[id(v)] for k, v in held.items()} for part, held in loaded.items()}

    def keep_constant(self, weights: Tensors) -> None:
        for tensor in filter(torch.is_tensor, weights.values()):
            self.platform.keep_constant(tensor)

    def weight_bytes(self, *parts: Part, streaming: bool = False) -> int:
        """What these parts take together on this rank, worked out from shapes alone."""
        shapes = ShapesOnly(self.layout, streaming)
        loaded = [
            self.plugin.call("load_weights", spec=self.spec, checkpoint=shapes, part=part)
            for part in parts
        ]
        sizes = {id(t): t.nbytes for part in loaded for t in part.values() if torch.is_tensor(t)}
        return sum(sizes.values())

    def model_bytes(self) -> int:
        kinds = self.layers_by_kind().values()
        layers = sum(len(numbers) * self.weight_bytes(numbers[0]) for numbers in kinds)
        return layers + self.weight_bytes(*self.ends)

    def new_caches(self, layer: int, pages: int, sequences: int) -> Tensors:
        caches = self.runner.caches(layer).items()
        return {
            name: self.platform.blank(cache.shape(pages, sequences), cache.dtype)
            for name, cache in caches
        }

    def copy_state(self, caches: Sequence[Tensors], source: int, target: int, group: int) -> None:
        """Copy what every layer keeps for the sequence in one slot of a group to another slot."""
        if group != self.spec.ranks.groups.index:
            return
        for layer, held in enumerate(caches):
            for name, cache in self.runner.caches(layer).items():
                if rows := cache.rows_per_sequence:
                    by_slot = held[name].unflatten(0, (-1, rows))
                    by_slot[target] = by_slot[source]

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

    def stages(self, layer: int) -> Mapping[str, Stage]:
        return self.runner.stages(layer)

    def check_alive(self) -> None:
        """Raise if no step can ever run again."""
        self.platform.check_alive()

    def close(self) -> None:
        """Stop any other processes."""

    def layers_by_kind(self) -> dict[str, list[int]]:
        kinds: dict[str, list[int]] = {}
        for layer in self.all_layers:
            kinds.setdefault(self.runner.layer_kind(layer), []).append(layer)
        return kinds

    def one_of_each_kind(self, layers: Sequence[int]) -> list[int]:
        """The first of each kind among these layers."""
        return sorted({self.runner.layer_kind(n): n for n in reversed(layers)}.values())
