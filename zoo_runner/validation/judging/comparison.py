"""Run our side a layer at a time, and judge each stage against the reference."""

from collections.abc import Iterable, Iterator, Sequence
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
from zoo_runner.validation.cases.case import Case, Target
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.diagnosis.inspection import Inspector
from zoo_runner.validation.expected.noise import Noise
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.judging.embedding_and_head import (
    end_to_end_errors,
    head_errors,
    input_errors,
    pick_errors,
)
from zoo_runner.validation.judging.judge import Judge, TokenErrors
from zoo_runner.validation.judging.model_under_test import ModelUnderTest, joined
from zoo_runner.validation.judging.observer import StageObserver
from zoo_runner.validation.judging.selections import SelectionJudge
from zoo_runner.validation.judging.stages import StageErrors
from zoo_runner.validation.report import Check


class Comparison:
    """Each stage runs alone, on the reference's input. The model itself also runs as a chain, in
    which each stage is fed our own output, to give its logits from end to end.
    """

    def __init__(self, case: Case, reference: Reference, tracker: Tracker) -> None:
        self.case, self._tracker = case, tracker
        noise = Noise(case.run_transformers, reference, case.network.spec.dtype)
        self._judge = Judge(case.workload, noise, case.plan.twin)
        drafts = [False, True] if case.network.spec.drafting else [False]
        self._models = [ModelUnderTest(case, reference, draft=draft) for draft in drafts]
        self._first_to_launch: dict[frozenset[Kernel], Target] = {}
        self.observer = StageObserver(self._models[0].input, tracker)
        """Of the stage that is running, or that ran last."""

    def run(self, targets: Sequence[Target] = ()) -> list[Check]:
        """These stages, or else all that the case has."""
        targets, checks = targets or [*filter(None, [self.case.only])], []
        chosen = (check for target in targets for check in self._alone(target))
        everything = (check for model in self._models for check in self._whole(model))
        try:
            for check in chosen if targets else everything:
                checks.append(check)  # noqa: PERF402  (those before a fault are kept)
        except KernelError as error:
            checks.append(self._fault(error))
        return checks

    def fails(self, target: Target, inspector: Inspector | None = None) -> bool:
        """Check one stage, and stop at the first step that shows it to be wrong."""
        try:
            checks = self._alone(target, inspector is None, inspector, stop_early=True)
            return not all(check.passed for check in checks)
        except KernelError:
            return True

    def _observing(self, target: Target, checks: bool = True) -> StageObserver:
        self.observer = StageObserver(
            target, None if self.case.plan.twin else self._tracker, checks
        )
        return self.observer

    def _fault(self, error: KernelError) -> Check:
        """A fault stops at a line. Run on without the checks, to see which token it spoils."""
        (fault,) = self._judged([TokenErrors("kernel fault", torch.empty(0), 0.0)])
        if fault.layer is not None and not self.case.network.platform.failure:
            with suppress(KernelError):
                for check in self._alone(self.observer.target, checks=False):
                    if not check.passed:
                        return replace(check, detail=str(error), kernels=fault.kernels)
        return replace(fault, detail=str(error))

    def _whole(self, model: ModelUnderTest) -> Iterator[Check]:
        chaining = not self.case.plan.twin
        yield from self._alone(model.input)
        chained = joined(model.run_input(self.observer)) if chaining else None
        for layer in model.layers:
            progress.status(f"Checking layer {layer + 1} of {model.layers.stop}")
            caches = model.new_caches(layer)
            chain_caches = model.new_caches(layer) if chaining else {}
            for target in (Target(layer, stage) for stage in model.stages(layer)):
                yield from self._stage(model, self._observing(target), caches)
                if chained is not None:
                    chained = self._chain(model, target, chained, chain_caches)
        progress.status("Checking the LM head")
        yield from self._alone(model.head)
        logits = None if chained is None else model.run_head(self.observer, chained)
        model.release()
        yield from self._alone(model.pick)
        if logits is not None:
            self._observing(model.logits)
            yield from self._judged(end_to_end_errors(model, logits))

    def _alone(
        self,
        target: Target,
        checks: bool = True,
        inspector: Inspector | None = None,
        stop_early: bool = False,
    ) -> Iterator[Check]:
        observer, limit = self._observing(target, checks), self._limit(target)
        if inspector:
            observer.inspector, observer.fused = inspector, False
        model = next(model for model in self._models if model.has(target))
        if target == model.input:
            return self._judged([input_errors(model, observer, limit)])
        if target == model.head:
            return self._judged(head_errors(model, observer, limit))
        if target.layer is None:
            return self._judged([pick_errors(model, observer)])
        return self._stage(model, observer, model.new_caches(target.layer), stop_early)

    def _judged(self, measured: Iterable[TokenErrors]) -> Iterator[Check]:
        return (check for found in measured for check in self._judge(self.observer, found))

    def _stage(
        self,
        model: ModelUnderTest,
        observer: StageObserver,
        caches: Tensors,
        stop_early: bool = False,
    ) -> Iterator[Check]:
        target, rows = observer.target, len(self.case.workload.tokens)
        assert target.layer is not None
        given, expected = model.stages(target.layer)[target.stage]
        choices = SelectionJudge(expected.selections, self._precision(target), adopt_all=True)
        errors = StageErrors(expected, given, partial(model.stage_of, target), choices, rows)

        def measured() -> Iterator[TokenErrors]:
            limit = self._limit(target, mixes_tokens=observer.has_used(caches.values()))
            return errors.so_far(limit, self.case.plan.median_limit)

        observer.choices, wanted = choices, partial(self._is_worth_running, observer, caches)
        observer.handed = expected.received
        for step, output in model.run_stage(observer, given, caches, wanted):
            errors.add(step, output, observer.branches)
            suspect = stop_early and any(found.past_its_limit for found in measured())
            if suspect and not all(check.passed for check in self._judged(measured())):
                break
        self._tracker.chose(expected.selections, observer.sources)
        yield from self._judged(measured())

    def _is_worth_running(self, observer: StageObserver, caches: Tensors, phase: str) -> bool:
        """Short steps show whether a stage is like an earlier one, and whether it has a cache."""
        if phase == "short":
            return True
        first = self._first_to_launch.setdefault(frozenset(observer.kernels), observer.target)
        if first != observer.target and observer.target.layer not in self.case.unlike:
            return False
        return phase != "long" or observer.has_used(caches.values())

    def _chain(
        self, model: ModelUnderTest, target: Target, hidden: Tensor, caches: Tensors
    ) -> Tensor:
        observer = self._observing(target)
        # In FP32 a flipped near-tie would fail the logits; in BF16 the chain runs free.
        if self.case.is_exact:
            steered = model.stages(target.layer)[target.stage][1].selections
            observer.choices = SelectionJudge(steered, self._precision(target), adopt_all=False)
        return joined(model.run_stage(observer, hidden, caches))

    def _precision(self, target: Target) -> torch.dtype:
        """The coarsest type that the stage rounds to."""
        spec = self.case.network.spec
        return torch.int8 if spec.int8 and target.layer is not None else spec.dtype

    def _limit(self, target: Target, mixes_tokens: bool = False) -> float:
        """A stage that uses a cache mixes tokens, and its softmax or state amplifies rounding."""
        usual = metrics.stage_limit(self._precision(target), self.case.trained, mixes_tokens)
        return self.case.plan.limit or usual
