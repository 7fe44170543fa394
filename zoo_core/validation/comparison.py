"""Run our side a layer at a time, and judge each stage against the reference."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

import torch
from torch import Tensor

from zoo_core.ascend.graph.call import Call, Kernel
from zoo_core.errors import KernelError, ZooError
from zoo_core.host import progress
from zoo_core.plugin.layout import Part
from zoo_core.plugin.step import Step
from zoo_core.reference import Reference, StageReference
from zoo_core.runtime.launcher import Observer
from zoo_core.validation import logits, metrics
from zoo_core.validation.coverage.tracker import Tracker
from zoo_core.validation.inspection import Inspector
from zoo_core.validation.judge import Judge, Measure, Target
from zoo_core.validation.noise import Noise
from zoo_core.validation.report import Check
from zoo_core.validation.selections import SelectionJudge
from zoo_core.validation.stages import StageTallies, Tally
from zoo_core.validation.trial import Trial
from zoo_core.validation.workload import PlannedStep

_HEAD_ROWS = 133  # a tall tile and a ragged one, then a launch as short as a decode step
_SHORT_LAUNCH = 3
_DRAFT = "draft "


class Comparison(Observer):
    """Each stage runs alone, on the reference's input. The model itself also runs as a chain, in
    which each stage is fed our own output, to give its logits from end to end.
    """

    checks = True

    def __init__(self, trial: Trial, reference: Reference, noise: Noise, tracker: Tracker) -> None:
        self._trial, self._network, self._reference = trial, trial.network, reference
        self._tracker = tracker
        self._judge = Judge(trial.workload, noise, trial.twin)
        spec = self._network.spec
        self._exact = spec.dtype == torch.float32 and not spec.int8
        self._steps = {
            draft: [(self._network.step(s.chunks), s) for s in trial.workload.steps(draft=draft)]
            for draft in {False, spec.drafting}
        }
        # The model's weights are held a part at a time. A twin is small enough to keep whole.
        self._held: dict[Part, dict[str, Tensor]] = {}
        self._layer = lru_cache(maxsize=None if trial.twin else 1)(self._read_layer)
        self._launched: set[Kernel] = set()
        self._inspector: Inspector | None = None
        self._touched: set[int] = set()
        self._first_to_launch: dict[frozenset[Kernel], Target] = {}
        self.target = Target(None, "embedding")
        self._choices: SelectionJudge | None = None
        self._rows = torch.empty(0)
        self._branches: list[Tensor] = []

    def launching(self, name: str, call: Call) -> None:
        self._judge.kernels[name] = call.signature.source
        self._launched.add(call.kernel)
        self._touched.update(map(_address, call.tensors))
        self._tracker.launched(name, call)
        if self._inspector:
            self._inspector.launching(name, call)

    def selected(self, name: str, indices: Tensor) -> None:
        if self._choices:
            self._choices.see(self._rows, name, indices)

    def added(self, branch: Tensor) -> None:
        self._branches.append(branch)

    def run(self) -> list[Check]:
        only, checks = self._trial.only, []
        with self._network.launch.observed_by(self):
            try:
                for check in self._alone(only) if only else self._everything():
                    checks.append(check)  # noqa: PERF402  (those before a fault are kept)
            except KernelError as error:
                checks.append(self._fault(error))
        return checks

    def fails(self, target: Target) -> bool:
        """Check one stage, and stop at the first step that shows it to be wrong."""
        with self._network.launch.observed_by(self):
            try:
                return not all(check.passed for check in self._alone(target, hasty=True))
            except KernelError:
                return True

    def inspect(self, target: Target) -> Inspector:
        """Run a wrong stage again, as far as its first wrong step, an op at a time."""
        progress.status("Looking for the wrong op")
        self.checks, self._inspector = False, Inspector(self._network.platform)
        self.fails(target)
        return self._inspector

    def _fault(self, error: KernelError) -> Check:
        """A fault stops at a line. Run on without the checks, to see which token it spoils."""
        fault = self._judge(self.target, Measure("kernel fault", 0.0), torch.empty(0), str(error))
        if fault.layer is not None:
            self.checks = False
            with suppress(KernelError):
                for check in self._alone(self.target):
                    if not check.passed:
                        return replace(check, detail=fault.detail, kernels=fault.kernels)
        return fault

    def _everything(self) -> Iterator[Check]:
        network = self._network
        yield from self._stack("", range(len(self._reference.layers)))
        if network.draft_layer is not None:
            yield from self._stack(_DRAFT, range(network.draft_layer, network.draft_layer + 1))

    def _stack(self, prefix: str, layers: range) -> Iterator[Check]:
        chaining = not self._trial.twin
        first = Target(layers[0], "draft input") if prefix else Target(None, "embedding")
        check, chained = self._first_stream(first)
        yield check
        for layer in layers:
            progress.status(f"Checking layer {layer + 1} of {layers.stop}")
            work = self._trial.workload
            caches = self._network.new_caches(layer, work.pages, work.slots) if chaining else {}
            for stage in self._network.stages(layer):
                yield from self._alone(Target(layer, stage))
                if chaining:
                    chained = self._chain(Target(layer, stage), chained, caches)
        progress.status("Checking the LM head")
        yield from self._alone(Target(None, f"{prefix}head"))
        ours = self._head(prefix, chained) if chaining else None
        yield from self._alone(Target(None, f"{prefix}pick"))
        if ours is not None:
            yield from self._end_to_end(prefix, ours)

    def _alone(self, target: Target, hasty: bool = False) -> Iterator[Check]:
        prefix = _DRAFT if target.stage.startswith(_DRAFT) else ""
        if target in (Target(None, "embedding"), Target(self._network.draft_layer, "draft input")):
            yield self._first_stream(target)[0]
        elif target.layer is not None:
            yield from self._stage(target, hasty)
        elif target.stage.endswith("head"):
            yield from self._head_alone(target, prefix)
        else:
            yield self._pick(target, prefix)

    def _enter(self, target: Target) -> None:
        self.target, self._judge.kernels, self._choices = target, {}, None
        self._launched, self._touched = set(), set()

    def _weights(self, part: Part) -> dict[str, Tensor]:
        if part not in self._held:
            if not self._trial.twin:
                self._held.clear()
            self._held[part] = self._network.weights(self._trial.checkpoint, part)
        return self._held[part]

    def _side(self, reference: Reference, draft: object) -> Reference:
        if draft and reference.draft is None:
            raise ZooError("the plugin's reference does not run the MTP layer")
        return reference.draft if draft and reference.draft else reference

    def _is_draft(self, layer: int | None) -> bool:
        return layer is not None and layer == self._network.draft_layer

    def _read_layer(self, layer: int) -> dict[str, tuple[Tensor, StageReference]]:
        """Each stage's input, and what the reference made of it."""
        draft = self._is_draft(layer)
        reference, index = self._side(self._reference, draft), 0 if draft else layer
        stages, ours = reference.layers[index], list(self._network.stages(layer))
        if ours != list(stages):
            raise ZooError(
                f"layer {layer} has the stages {ours} in the runner, "
                f"but {list(stages)} in the reference"
            )
        return {name: (reference.input_of(index, name), stages[name]) for name in stages}

    def _precision(self, target: Target) -> torch.dtype:
        """The coarsest type that the stage rounds to."""
        spec = self._network.spec
        return torch.int8 if spec.int8 and target.layer is not None else spec.dtype

    def _limit(self, target: Target) -> float:
        if self._trial.twin == "logic":
            return metrics.LOGIC_LIMIT
        return metrics.stage_limit(target.stage, self._precision(target), self._trial.trained)

    def _outputs(
        self,
        draft: bool,
        run: Callable[[Step, Tensor], Tensor],
        wanted: Callable[[str], bool] = lambda phase: True,
    ) -> Iterator[tuple[PlannedStep, Tensor]]:
        for step, planned in self._steps[draft]:
            if not wanted(planned.phase):
                return
            self._rows, self._branches = planned.reference_rows, []
            if self._inspector:
                self._inspector.other_choice = None
            yield planned, run(step, planned.reference_rows).cpu()

    def _joined(self, outputs: Iterator[tuple[PlannedStep, Tensor]]) -> Tensor:
        steps, pieces = zip(*outputs, strict=True)
        return torch.cat(pieces)[torch.cat([step.rows for step in steps]).argsort()]

    def _first_stream(self, target: Target) -> tuple[Check, Tensor]:
        """The embedding, or the MTP layer's input."""
        self._enter(target)
        runner, draft = self._network.runner, target.layer is not None
        weights = self._weights("draft" if draft else "embedding")
        hidden = self._reference.final_stream if draft else torch.empty(0)

        def run(step: Step, rows: Tensor) -> Tensor:
            if draft:
                return runner.draft_input(self._network.platform.place(hidden[rows]), weights, step)
            return runner.embed(weights, step)

        expected = self._side(self._reference, draft).embedding
        measure = Measure("relative L2", self._limit(target))
        tally = Tally(measure, torch.zeros(len(self._trial.workload.tokens)))
        outputs = list(self._outputs(draft, run))
        for step, output in outputs:
            tally.compare(step, output, expected[step.reference_rows])
        if not expected.any():
            tally = Tally(measure, torch.empty(0), metrics.ALL_ZERO)
        return self._judge(target, measure, tally.errors, tally.detail), self._joined(iter(outputs))

    def _run_stage(
        self, target: Target, given: Tensor, caches: dict[str, Tensor]
    ) -> Iterator[tuple[PlannedStep, Tensor]]:
        assert target.layer is not None
        stage, weights = (
            self._network.stages(target.layer)[target.stage],
            self._weights(target.layer),
        )
        place = self._network.platform.place
        return self._outputs(
            self._is_draft(target.layer),
            lambda step, rows: stage(place(given[rows]), weights, caches, step),
            partial(self._is_worth_running, target, caches),
        )

    def _stage(self, target: Target, hasty: bool) -> Iterator[Check]:
        assert target.layer is not None
        self._enter(target)
        work, draft = self._trial.workload, self._is_draft(target.layer)
        given, expected = self._layer(target.layer)[target.stage]
        index = 0 if draft else target.layer
        self._choices = SelectionJudge(expected.selections, self._precision(target), adopt_all=True)
        tallies = StageTallies(
            expected,
            given,
            lambda rerun: self._side(rerun, draft).layers[index][target.stage],
            self._limit(target),
            self._choices,
            len(work.tokens),
            # In FP32 few codes flip, so most rows are as exact as without W8A8.
            metrics.LOGIC_LIMIT if self._trial.twin == "w8a8" else None,
        )
        caches = self._network.new_caches(target.layer, work.pages, work.slots)

        rows = 0

        def checks() -> Iterator[Check]:
            return (self._judge(target, t.measure, t.errors[:rows], t.detail) for t in tallies)

        for step, output in self._run_stage(target, given, caches):
            tallies.add(step, output, self._branches)
            rows = max(rows, int(step.rows.max()) + 1)
            if hasty and tallies.past_a_fixed_limit(step) and not all(c.passed for c in checks()):
                break
        self._tracker.chose(expected.selections, self._judge.kernels)
        yield from checks()

    def _is_worth_running(self, target: Target, caches: dict[str, Tensor], phase: str) -> bool:
        """Short steps show whether a stage is like an earlier one, and whether it has a cache."""
        if phase == "short":
            return True
        first = self._first_to_launch.setdefault(frozenset(self._launched), target)
        if first != target and target.layer not in self._trial.unlike:
            return False
        return phase != "long" or any(_address(c) in self._touched for c in caches.values())

    def _chain(self, target: Target, hidden: Tensor, caches: dict[str, Tensor]) -> Tensor:
        assert target.layer is not None
        # In FP32 a flipped near-tie would fail the logits; in BF16 the chain runs free.
        steered = self._layer(target.layer)[target.stage][1].selections if self._exact else {}
        self._choices = SelectionJudge(steered, self._precision(target), adopt_all=False)
        return self._joined(self._run_stage(target, hidden, caches))

    def _head(self, prefix: str, hidden: Tensor) -> Tensor:
        weights = self._weights("draft_head" if prefix else "head")
        return self._network.runner.logits(self._network.platform.place(hidden), weights).cpu()

    def _head_alone(self, target: Target, prefix: str) -> Iterator[Check]:
        """At the published widths it costs as much as several layers, so it gets few rows."""
        self._enter(target)
        reference, rows = self._side(self._reference, prefix), self._trial.workload.reference_rows
        rows = rows if self._trial.twin else rows[:_HEAD_ROWS]
        launches = reference.input_of(None, "head")[rows].tensor_split([-_SHORT_LAUNCH])
        ours = torch.cat([self._head(prefix, hidden) for hidden in launches if len(hidden)])
        expected = reference.logits[rows]
        if ours.shape != expected.shape:
            raise KernelError(f"the output is {list(ours.shape)}, not {list(expected.shape)}")
        if not expected.any():
            yield self._judge(target, Measure("relative L2", 0.0), torch.empty(0), metrics.ALL_ZERO)
            return
        for measure, errors in logits.head_measures(
            ours, expected, lambda r: self._side(r, prefix).logits[rows], self._limit(target)
        ):
            detail = None if errors.isfinite().all() else metrics.why_not_finite(ours, expected)
            yield self._judge(target, measure, errors, detail)

    def _pick(self, target: Target, prefix: str) -> Check:
        """Each half of the rows has its own number of candidates; the last row is picked alone."""
        self._enter(target)
        rows = self._trial.workload.reference_rows[: None if self._trial.twin else _HEAD_ROWS]
        expected, errors = self._side(self._reference, prefix).logits[rows], []
        vocabulary = expected.shape[1]
        launches = expected.tensor_split([len(rows) // 2, len(rows) - 1])
        for own, spare in zip(launches, (0, _SHORT_LAUNCH, 0), strict=True):
            if len(own):
                candidates = max(1, vocabulary - spare)
                scores = logits.with_best_ids_at_the_ends(own, candidates)
                picked = self._network.runner.pick(self._network.platform.place(scores), candidates)
                errors.append(metrics.regret(scores[:, :candidates], picked.cpu().flatten()))
        return self._judge(target, Measure("logit behind the best", 0.0), torch.cat(errors))

    def _end_to_end(self, prefix: str, ours: Tensor) -> Iterator[Check]:
        self._enter(target := Target(None, f"{prefix}logits"))
        # The gate's limits are for BF16's rounding of a whole, trained model's logits.
        whole = len(self._reference.layers) == len(self._network.layers)
        gated = self._trial.trained and whole and not prefix and not self._network.spec.int8
        of = partial(self._logits_of, prefix)
        for measure, errors in logits.end_to_end_measures(
            ours, of(self._reference), of, exact=self._exact, gated=gated
        ):
            yield self._judge(target, measure, errors)

    def _logits_of(self, prefix: str, reference: Reference) -> Tensor:
        return self._side(reference, prefix).logits


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
