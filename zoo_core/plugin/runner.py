"""The base of every plugin's runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import TypeAlias

import torch
from torch import Tensor

from zoo_core.plugin.cache import Cache
from zoo_core.plugin.config import DecoderConfig
from zoo_core.plugin.launcher import Launcher
from zoo_core.plugin.step import Step, Tensors

Stage: TypeAlias = Callable[[Tensor, Tensors, Tensors, Step], Tensor]
"""(residual stream in FP32, the layer's weights, its caches, the step) -> the stream after it."""


class Runner(ABC):
    """Launches a model's kernels, and does bookkeeping only: all arithmetic is in the kernels.

    It holds neither weights nor caches, so the core can run a model a step at a time, to
    generate, or a layer at a time, to validate in little memory.

    A `zoo_core.layers.Decoder` makes its own runner. One that is written by hand must override
    `embed`, `logits` and `pick`, or have the kernels and weights that their docstrings name.
    """

    can_draft = False
    """Whether the model has an MTP layer. It takes the number after the last layer's."""

    def __init__(self, config: DecoderConfig, launch: Launcher) -> None:
        self.config = config
        self.launch = launch

    @abstractmethod
    def stages(self, layer: int) -> Mapping[str, Stage]:
        """The layer's stages in order, named as in the reference. Each is validated alone."""

    @abstractmethod
    def caches(self, layer: int) -> Mapping[str, Cache]:
        """What the layer keeps between steps."""

    def layer_kind(self, layer: int) -> str:
        """Layers of one kind launch the same kernels, and are compiled and profiled once."""
        return "decoder"

    def embed(self, weights: Tensors, step: Step) -> Tensor:
        """The first layer's input. It launches "embedding" on the weight "table"."""
        hidden: Tensor = self.launch("embedding", step.token_ids, weights["table"])
        return hidden

    def logits(self, hidden: Tensor, weights: Tensors) -> Tensor:
        """FP32 logits. It launches "norm" and "lm_head", each on the weight of its name."""
        normed = self.launch("norm", hidden, weights["norm"])
        logits: Tensor = self.launch("lm_head", normed, weights["lm_head"])
        return logits

    def draft_input(self, hidden: Tensor, weights: Tensors, step: Step) -> Tensor:
        """The MTP layer's input, from the last layer's output and each position's next token."""
        raise NotImplementedError

    def pick(self, logits: Tensor, candidates: int) -> Tensor:
        """[rows, 1]: the best id below `candidates` in each row. It launches "greedy_pick"."""
        if candidates not in self._ids:
            ids = torch.arange(candidates, dtype=torch.float32)[None]
            self._ids[candidates] = self.launch.place(ids)
        picked: Tensor = self.launch("greedy_pick", logits, self._ids[candidates])
        return picked

    @cached_property
    def _ids(self) -> dict[int, Tensor]:
        """The pick's, which go to the device once."""
        return {}
