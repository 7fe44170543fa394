"""One rank's part in a pass."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from zoo_core.plugin.layout import Part
from zoo_core.plugin.ranks import Ranks
from zoo_core.plugin.runner import Runner
from zoo_core.plugin.step import Tensors
from zoo_runner.execution.passes.batch import Pass
from zoo_runner.execution.passes.tables import Tables


class Outputs(NamedTuple):
    """They are on the device, and hold their values until the next pass of the same kind."""

    hidden: Tensor
    logits: Tensor | None = None
    best: Tensor | None = None
    """Each row's best id in FP32, to share a download with logits; -1 if a logit is not finite."""


@dataclass(frozen=True)
class Share:
    """The first rank also has the embedding and the head, and runs them for every group."""

    runner: Runner
    ranks: Ranks
    weights: Mapping[Part, Tensors]
    caches: Mapping[int, Tensors]

    def run(self, work: Pass, tables: Tables, earlier: Tensor | None) -> Outputs:
        """To draft, the first rank needs the last layer's output, `earlier`."""
        ranks, groups, runner = self.ranks, self.ranks.groups, self.runner
        groups.rows = work.rows
        step = tables.step(work.groups[groups.index])
        if ranks.everyone.index:
            hidden = runner.launch.blank([sum(work.rows), *work.row_shape], torch.float32).zero_()
        else:
            whole = step if groups.count == 1 else tables.step([*chain(*work.groups)])
            if work.sources is None or earlier is None:
                hidden = runner.embed(self.weights["embedding"], whole)
            else:
                followed = earlier[step.table(work.sources)]
                hidden = runner.draft_input(followed, self.weights["draft"], whole)
        hidden = groups.own(ranks.everyone.sum(hidden))
        for layer in work.layers:
            for stage in runner.stages(layer).values():
                hidden = stage(hidden, self.weights[layer], self.caches[layer], step)
        if groups.count > 1:
            hidden = ranks.gather(hidden)
        if ranks.everyone.index or not work.predicting:
            return Outputs(hidden)
        head = self.weights["head" if work.sources is None else "draft_head"]
        logits = runner.logits(hidden[step.table(work.predicting)], head)
        picked = runner.pick(logits, work.candidates).flatten().float()
        return Outputs(hidden, logits, picked.masked_fill(~logits.sum(1).isfinite(), -1))
