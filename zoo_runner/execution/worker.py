"""One rank's part in a forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from zoo_core.plugin.layout import Part
from zoo_core.plugin.step import Step, Tensors
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.input_buffers import InputBuffers
from zoo_runner.execution.network import Network


class Inputs(NamedTuple):
    """A batch as a rank's runner takes it."""

    step: Step
    all_groups: Step
    sources: Tensor | None
    predicting: Tensor | None


class Outputs(NamedTuple):
    """They are on the device, and hold their values until the next pass of the same kind."""

    hidden: Tensor
    logits: Tensor | None = None
    best: Tensor | None = None
    """Each row's best id in FP32, to share a download with logits; -1 if a logit is not finite."""


@dataclass(frozen=True)
class Worker:
    """A rank's layers. The first rank also runs the embedding and the head, for every group."""

    network: Network
    weights: Mapping[Part, Tensors]
    caches: Mapping[int, Tensors]

    def prepare(self, batch: ForwardBatch, buffers: InputBuffers) -> Inputs:
        ranks = self.network.spec.ranks
        step = buffers.step(batch.groups[ranks.groups.index])
        if ranks.everyone.index:
            return Inputs(step, step, None, None)
        all_groups = step if len(batch.groups) == 1 else buffers.step([*chain(*batch.groups)])
        rows = (buffers.table(own) if own else None for own in (batch.sources, batch.predicting))
        return Inputs(step, all_groups, *rows)

    def forward(
        self,
        batch: ForwardBatch,
        inputs: Inputs,
        earlier: Tensor | None = None,
        begin: Callable[[Part], None] = lambda part: None,
    ) -> Outputs:
        """To draft, the first rank needs the last layer's output, `earlier`.

        `begin` hears of each part of the model before it runs.
        """
        runner, ranks = self.network.runner, self.network.spec.ranks
        ranks.groups.rows, ranks.groups.capturable = batch.rows, batch.capturable
        begin("embedding" if batch.sources is None else "draft")
        if ranks.everyone.index:
            hidden = runner.launch.blank([sum(batch.rows), *batch.row_shape], torch.float32).zero_()
        elif inputs.sources is None or earlier is None:
            hidden = runner.embed(self.weights["embedding"], inputs.all_groups)
        else:
            followed = earlier[inputs.sources]
            hidden = runner.draft_input(followed, self.weights["draft"], inputs.all_groups)
        hidden = ranks.groups.own(ranks.everyone.all_reduce(hidden))
        for layer in batch.layers:
            begin(layer)
            with self.network.launch.layer():
                for stage in runner.stages(layer).values():
                    hidden = stage(hidden, self.weights[layer], self.caches[layer], inputs.step)
        head: Part = "head" if batch.sources is None else "draft_head"
        begin(head)
        if ranks.groups.count > 1:
            hidden = ranks.gather(hidden)
        if inputs.predicting is None:
            return Outputs(hidden)
        logits = runner.logits(hidden[inputs.predicting], self.weights[head])
        picked = runner.pick(logits, batch.candidates)
        if self.network.platform.is_dry:
            return Outputs(hidden, logits)
        best = picked.flatten().float().masked_fill(~logits.sum(1).isfinite(), -1)
        return Outputs(hidden, logits, best)
