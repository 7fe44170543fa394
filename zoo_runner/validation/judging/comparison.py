"""Run our side a layer at a time, and judge each stage against the reference."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zoo_core.errors import KernelError
from zoo_core.host import progress
from zoo_core.plugin.kernel import Kernel
from zoo_core.plugin.step import Tensors
from zoo_core.reference import Reference
from zoo_runner.validation.cases.case import Case
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.diagnosis.inspection import Inspector
from zoo_runner.validation.expected.noise import Noise
from zoo_runner.validation.judging import embedding_and_head, metrics
from zoo_runner.validation.judging.judge import Judge, Measure, TokenErrors
from zoo_runner.validation.judging.model_under_test import ModelUnderTest, joined
from zoo_runner.validation.judging.observer import StageObserver, Target
from zoo_runner.validation.judging.selections import SelectionJudge
from zoo_runner.validation.judging.stages import StageErrors
from zoo_runner.validation.report import Check


class Comparison:
    """Each stage runs alone, on the reference's input. The model itself also runs as a chain, in
    which each stage is fed our own output, to give its logits from end to end.
    """

    def __init__(self, case: Case, reference: Reference, tracker: Tracker) -> None:
        self._case, self._tracker = case, tracker
        noise = Noise(case.run_transformers, reference, case.network.spec.dtype)
        self._judge = Judge(case.workload, noise, case.twin)
        drafts = [False, True] if case.network.spec.drafting else [False]
        self._models = [ModelUnderTest(case, reference, draft=draft) for draft in drafts]
        self._first_to_launch: dict[frozenset[Kernel], Target] = {}
        self.observer = StageObserver(self._models[0].input, tracker)
        """Of the stage that is running, or that ran last."""

    def run(self) -> list[Check]:
        only, checks = self._case.only, []
        everything = (check for model in self._models for check in self._whole(model))
        try:
            for check in self._alone(self._observing(only)) if only else everything:
                checks.append(check)  # noqa: PERF402  (those before a fault are kept)
        except KernelError as error:
            checks.append(self._fault(error))
        return checks

    def fails(self, target: Target, inspector: Inspector | None = None) -> bool:
        """Check one stage, and stop at the first step that shows it to be wrong."""
        observer = self._observing(target, checks=inspector is None)
        if inspector:
            observer.inspector, observer.fused = inspector, False
        try:
            return not all(check.passed for check in self._alone(observer, hasty=True))
        except KernelError:
            return True

    def _observing(self, target: Target, checks: bool = True) -> StageObserver:
        self.observer = StageObserver(target, self._tracker, checks)
        return self.observer

    def _fault(self, error: KernelError) -> Check:
        """A fault stops at a line. Run on without the checks, to see which token it spoils."""
        stopped = TokenErrors(Measure("kernel fault", 0.0), torch.empty(0), str(error))
        fault = self._judge(self.observer, stopped)
        if fault.layer is not None and not self._case.network.platform.failure:
            with suppress(KernelError):
                for check in self._alone(self._observing(self.observer.target, checks=False)):
                    if not check.passed:
                        return replace(check, detail=fault.detail, kernels=fault.kernels)
        return fault

    def _whole(self, model: ModelUnderTest) -> Iterator[Check]:
        chaining, observer = not self._case.twin, self._observing(model.input)
        chained = joined(model.run_input(observer))
        yield self._judge(
            observer, embedding_and_head.input_errors(model, chained, self._limit(model.input))
        )
        for layer in model.layers:
            progress.status(f"Checking layer {layer + 1} of {model.layers.stop}")
            caches, chain_caches = (
                model.new_caches(layer),
                model.new_caches(layer) if chaining else {},
            )
            for target in (Target(layer, stage) for stage in model.stages(layer)):
                yield from self._stage(model, self._observing(target), caches)
                if chaining:
                    chained = self._chain(model, self._observing(target), chained, chain_caches)
        progress.status("Checking the LM head")
        yield from self._alone(self._observing(model.head))
        logits = model.run_head(self.observer, chained) if chaining else None
        model.release()
        yield from self._alone(self._observing(model.pick))
        if logits is not None:
            yield from self._judged(
                self._observing(model.logits), embedding_and_head.end_to_end_errors(model, logits)
            )

    def _alone(self, observer: StageObserver, hasty: bool = False) -> Iterator[Check]:
        target, limit = observer.target, self._limit(observer.target)
        model = next(model for model in self._models if model.has(target))
        if target == model.input:
            yield self._judge(
                observer,
                embedding_and_head.input_errors(model, joined(model.run_input(observer)), limit),
            )
        elif target.layer is not None:
            yield from self._stage(model, observer, model.new_caches(target.layer), hasty)
        elif target == model.head:
            yield from self._judged(
                observer, embedding_and_head.head_errors(model, observer, limit)
            )
        else:
            yield self._judge(observer, embedding_and_head.pick_errors(model, observer))

    def _judged(self, observer: StageObserver, measured: Iterable[TokenErrors]) -> Iterator[Check]:
        return (self._judge(observer, found) for found in measured)

    def _stage(
        self, model: ModelUnderTest, observer: StageObserver, caches: Tensors, hasty: bool = False
    ) -> Iterator[Check]:
        target = observer.target
        assert target.layer is not None
        index, (given, expected) = (
            model.layers.index(target.layer),
            model.stages(target.layer)[target.stage],
        )
        observer.choices = SelectionJudge(
            expected.selections, self._precision(target), adopt_all=True
        )
        measured = StageErrors(
            expected,
            given,
            lambda rerun: model.within(rerun).layers[index][target.stage],
            self._limit(target),
            observer.choices,
            len(self._case.workload.tokens),
            # In FP32 few codes flip, so most rows are as exact as without W8A8.
            metrics.LOGIC_LIMIT if self._case.twin == "w8a8" else None,
        )
        wanted = partial(self._is_worth_running, observer, caches)
        for step, output in model.run_stage(observer, given, caches, wanted):
            measured.add(step, output, observer.branches)
            suspect = hasty and measured.past_a_fixed_limit(step)
            if suspect and not all(check.passed for check in self._judged(observer, measured)):
                break
        self._tracker.chose(expected.selections, observer.sources)
        yield from self._judged(observer, measured)

    def _is_worth_running(self, observer: StageObserver, caches: Tensors, phase: str) -> bool:
        """Short steps show whether a stage is like an earlier one, and whether it has a cache."""
        if phase == "short":
            return True
        first = self._first_to_launch.setdefault(frozenset(observer.kernels), observer.target)
        if first != observer.target and observer.target.layer not in self._case.unlike:
            return False
        return phase != "long" or observer.has_used(caches.values())

    def _chain(
        self, model: ModelUnderTest, observer: StageObserver, hidden: Tensor, caches: Tensors
    ) -> Tensor:
        target = observer.target
        # In FP32 a flipped near-tie would fail the logits; in BF16 the chain runs free.
        if self._case.is_exact:
            steered = model.stages(target.layer)[target.stage][1].selections
            observer.choices = SelectionJudge(steered, self._precision(target), adopt_all=False)
        return joined(model.run_stage(observer, hidden, caches))

    def _precision(self, target: Target) -> torch.dtype:
        """The coarsest type that the stage rounds to."""
        spec = self._case.network.spec
        return torch.int8 if spec.int8 and target.layer is not None else spec.dtype

    def _limit(self, target: Target) -> float:
        if self._case.twin == "logic":
            return metrics.LOGIC_LIMIT
        return metrics.stage_limit(target.stage, self._precision(target), self._case.trained)
