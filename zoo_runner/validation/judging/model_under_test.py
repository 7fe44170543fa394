"""Our side of a validation: an input, some layers and a head, run a part at a time."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Part
from zoo_core.plugin.step import Step, Tensors
from zoo_core.reference import Reference, StageReference
from zoo_runner.validation.cases.case import Case, Target
from zoo_runner.validation.cases.workload import PlannedStep
from zoo_runner.validation.judging.observer import StageObserver

Outputs = Iterator[tuple[PlannedStep, Tensor]]


class ModelUnderTest:
    """The model's own layers or, with `draft`, its MTP layer, beside their reference."""

    def __init__(self, case: Case, whole: Reference, *, draft: bool) -> None:
        self.case, self.draft = case, draft
        self._network, self._whole = case.network, whole
        first = len(self._network.layers) if draft else 0
        self.layers = range(first, first + (1 if draft else len(whole.layers)))
        self.input = Target(first, "draft input") if draft else Target(None, "embedding")
        self.head, self.pick, self.logits = (
            Target(None, f"draft {name}" if draft else name) for name in ("head", "pick", "logits")
        )
        self._steps = [(self._network.step(s.chunks), s) for s in case.workload.steps(draft=draft)]
        # A model is held a part at a time. A twin is small enough to keep whole.
        self._held: dict[Part, Tensors] = {}
        self.stages = lru_cache(maxsize=None if case.plan.twin else 1)(self._read_stages)

    def has(self, target: Target) -> bool:
        return target.layer in self.layers or target in (self.input, self.head, self.pick)

    @property
    def reference(self) -> Reference:
        return self.within(self._whole)

    def within(self, whole: Reference) -> Reference:
        """This model's part of a reference, or of a rerun of it."""
        if not self.draft:
            return whole
        if whole.draft is None:
            raise ZooError("the plugin's reference does not run the MTP layer")
        return whole.draft

    def stage_of(self, target: Target, whole: Reference) -> StageReference:
        return self.within(whole).layers[self.layers.index(target.layer or 0)][target.stage]

    def _read_stages(self, layer: int) -> dict[str, tuple[Tensor, StageReference]]:
        """Each stage's input, and what the reference made of it."""
        index, ours = self.layers.index(layer), list(self._network.stages(layer))
        stages = self.reference.layers[index]
        if ours != list(stages):
            raise ZooError(
                f"layer {layer} has the stages {ours} in the runner, "
                f"but {list(stages)} in the reference"
            )
        return {name: (self.reference.input_of(index, name), stages[name]) for name in stages}

    def new_caches(self, layer: int) -> Tensors:
        work = self.case.workload
        return self._network.new_caches(layer, work.pages, work.slots)

    def release(self) -> None:
        if not self.case.plan.twin:
            self._held.clear()

    def _weights(self, part: Part) -> Tensors:
        if part not in self._held:
            self.release()
            self._held[part] = self._network.weights(self.case.checkpoint, part)
        return self._held[part]

    def run_input(self, observer: StageObserver) -> Outputs:
        runner, place = self._network.runner, self._network.platform.place
        if not self.draft:
            return self._each_step(
                observer, lambda step, _: runner.embed(self._weights("embedding"), step)
            )
        weights, hidden = self._weights("draft"), self._whole.final_stream
        return self._each_step(
            observer, lambda step, rows: runner.draft_input(place(hidden[rows]), weights, step)
        )

    def run_stage(
        self,
        observer: StageObserver,
        given: Tensor,
        caches: Tensors,
        wanted: Callable[[str], bool] = lambda phase: True,
    ) -> Outputs:
        """It stops before the first phase of the workload that is not `wanted`."""
        layer, place = observer.target.layer, self._network.platform.place
        assert layer is not None
        stage, weights = self._network.stages(layer)[observer.target.stage], self._weights(layer)
        return self._each_step(
            observer, lambda step, rows: stage(place(given[rows]), weights, caches, step), wanted
        )

    def run_head(self, observer: StageObserver, hidden: Tensor) -> Tensor:
        weights = self._weights("draft_head" if self.draft else "head")
        with self._network.launch.observed_by(observer):
            return self._network.runner.logits(self._network.platform.place(hidden), weights).cpu()

    def run_pick(self, observer: StageObserver, logits: Tensor, candidates: int) -> Tensor:
        with self._network.launch.observed_by(observer):
            picked = self._network.runner.pick(self._network.platform.place(logits), candidates)
        return picked.cpu().flatten()

    def _each_step(
        self,
        observer: StageObserver,
        run: Callable[[Step, Tensor], Tensor],
        wanted: Callable[[str], bool] = lambda phase: True,
    ) -> Outputs:
        for step, planned in self._steps:
            if not wanted(planned.phase):
                return
            observer.begin_step(planned.reference_rows)
            with self._network.launch.observed_by(observer):
                output = run(step, planned.reference_rows).cpu()
            yield planned, output


def joined(outputs: Iterable[tuple[PlannedStep, Tensor]]) -> Tensor:
    """Every step's rows, in the order of the workload's tokens."""
    steps, pieces = zip(*outputs, strict=True)
    return torch.cat(pieces)[torch.cat([step.rows for step in steps]).argsort()]
