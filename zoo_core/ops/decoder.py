"""A decoder whose layers are an attention and an MLP, each after an RMSNorm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ops.vocabulary import end_kernels
from zoo_core.plugin.config import DecoderConfig, Spec
from zoo_core.plugin.layout import Checkpoint, Part, Stored, end_layout, end_weights, scale
from zoo_core.plugin.runner import Runner, Stage
from zoo_core.plugin.step import Cache, Launcher, Step, Tensors


class Block(Protocol):
    """A layer's attention or its MLP. `prefix` starts the names of its stored tensors."""

    def layout(self, prefix: str) -> Mapping[str, Stored]: ...

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors: ...

    def kernels(self) -> Mapping[str, Kernel]: ...

    def caches(self) -> Mapping[str, Cache]: ...

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        """residual + block(x), where x is the normalised stream.

        Across ranks, each adds its own share of block(x), and their results are summed.
        """


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block
    kind: str = "decoder"
    attention_name: str = "self_attn"
    """What the checkpoint calls the attention's module."""

    def parts(self, number: int) -> list[tuple[str, str, str, Block]]:
        """Each stage's name, stored norm, stored prefix and block."""
        prefix = f"model.layers.{number}"
        attention = f"{prefix}.input_layernorm.weight", f"{prefix}.{self.attention_name}"
        mlp = f"{prefix}.post_attention_layernorm.weight", f"{prefix}.mlp"
        return [("attention", *attention, self.attention), ("mlp", *mlp, self.mlp)]


@dataclass(frozen=True)
class Decoder:
    """Answers four of a plugin's hooks, for a checkpoint with transformers' usual names."""

    config: DecoderConfig
    spec: Spec
    layers: list[Layer]

    def layout(self) -> dict[str, Stored]:
        layout = end_layout(self.config)
        for number, layer in enumerate(self.layers[: self.config.num_hidden_layers]):
            layout |= self.layer_layout(layer, number)
        return layout

    def layer_layout(self, layer: Layer, number: int) -> dict[str, Stored]:
        layout: dict[str, Stored] = {}
        for _, norm, prefix, block in layer.parts(number):
            layout |= {norm: scale(self.config.hidden_size), **block.layout(prefix)}
        return layout

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        if not isinstance(part, int):
            return end_weights(checkpoint, part, self.spec.dtype)
        weights: Tensors = {}
        for stage, norm, prefix, block in self.layers[part].parts(part):
            weights[f"{stage}_norm"] = checkpoint.read(norm, torch.float32)[None]
            weights |= block.weights(checkpoint, prefix)
        return weights

    def kernels(self) -> dict[str, Kernel]:
        config = self.config
        kernels = end_kernels(
            config.vocab_size, config.hidden_size, config.rms_norm_eps, self.spec.dtype
        )
        for layer in {id(layer): layer for layer in self.layers}.values():
            kernels |= {**layer.attention.kernels(), **layer.mlp.kernels()}
        return kernels

    def runner(self, launch: Launcher) -> Runner:
        return DecoderRunner(self, launch)


class DecoderRunner(Runner):
    def __init__(self, decoder: Decoder, launch: Launcher) -> None:
        super().__init__(decoder.config, launch)
        self._layers = decoder.layers
        self._ranks = decoder.spec.ranks
        self._stages = [
            {name: self._stage(name, block) for name, _, _, block in layer.parts(number)}
            for number, layer in enumerate(self._layers)
        ]

    def stages(self, layer: int) -> dict[str, Stage]:
        return self._stages[layer]

    def _stage(self, name: str, block: Block) -> Stage:
        def run(hidden: Tensor, weights: Tensors, caches: Tensors, step: Step) -> Tensor:
            normed = self.launch("norm", hidden, weights[f"{name}_norm"])
            residual = self._ranks.once(hidden)
            return self._ranks.sum(block(self.launch, normed, residual, weights, caches, step))

        return run

    def caches(self, layer: int) -> dict[str, Cache]:
        return {**self._layers[layer].attention.caches(), **self._layers[layer].mlp.caches()}

    def layer_kind(self, layer: int) -> str:
        return self._layers[layer].kind
