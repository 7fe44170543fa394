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
from zoo_runner.validation import ends, metrics
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.inspection import Inspector
from zoo_runner.validation.judge import Judge, Measure, Tally
from zoo_runner.validation.noise import Noise
from zoo_runner.validation.report import Check
from zoo_runner.validation.selections import SelectionJudge
from zoo_runner.validation.stack import Stack, joined
from zoo_runner.validation.stages import StageTallies
from zoo_runner.validation.trial import Trial
from zoo_runner.validation.watch import Target, Watch


class Comparison:
    """Each stage runs alone, on the reference's input. The model itself also runs as a chain, in
    which each stage is fed our own output, to give its logits from end to end.
    """

    def __init__(self, trial: Trial, reference: Reference, tracker: Tracker) -> None:
        self._trial, self._tracker = trial, tracker
        noise = Noise(trial.run_transformers, reference, trial.network.spec.dtype)
        self._judge = Judge(trial.workload, noise, trial.twin)
        drafts = [False, True] if trial.network.spec.drafting else [False]
        self._stacks = [Stack(trial, reference, draft=draft) for draft in drafts]
        self._first_to_launch: dict[frozenset[Kernel], Target] = {}
        self.watch = Watch(self._stacks[0].input, tracker)
        """Of the stage that is running, or that ran last."""

    def run(self) -> list[Check]:
        only, checks = self._trial.only, []
        everything = (check for stack in self._stacks for check in self._whole(stack))
        try:
            for check in self._alone(self._watching(only)) if only else everything:
                checks.append(check)  # noqa: PERF402  (those before a fault are kept)
        except KernelError as error:
            checks.append(self._fault(error))
        return checks

    def fails(self, target: Target, inspector: Inspector | None = None) -> bool:
        """Check one stage, and stop at the first step that shows it to be wrong."""
        watch = self._watching(target, checks=inspector is None)
        if inspector:
            watch.inspector, watch.fused = inspector, False
        try:
            return not all(check.passed for check in self._alone(watch, hasty=True))
        except KernelError:
            return True

    def _watching(self, target: Target, checks: bool = True) -> Watch:
        self.watch = Watch(target, self._tracker, checks)
        return self.watch

    def _fault(self, error: KernelError) -> Check:
        """A fault stops at a line. Run on without the checks, to see which token it spoils."""
        stopped = Tally(Measure("kernel fault", 0.0), torch.empty(0), str(error))
        fault = self._judge(self.watch, stopped)
        if fault.layer is not None and not self._trial.network.platform.failure:
            with suppress(KernelError):
                for check in self._alone(self._watching(self.watch.target, checks=False)):
                    if not check.passed:
                        return replace(check, detail=fault.detail, kernels=fault.kernels)
        return fault

    def _whole(self, stack: Stack) -> Iterator[Check]:
        chaining, watch = not self._trial.twin, self._watching(stack.input)
        chained = joined(stack.run_input(watch))
        yield self._judge(watch, ends.input_tally(stack, chained, self._limit(stack.input)))
        for layer in stack.layers:
            progress.status(f"Checking layer {layer + 1} of {stack.layers.stop}")
            caches, chain_caches = (
                stack.new_caches(layer),
                stack.new_caches(layer) if chaining else {},
            )
            for target in (Target(layer, stage) for stage in stack.stages(layer)):
                yield from self._stage(stack, self._watching(target), caches)
                if chaining:
                    chained = self._chain(stack, self._watching(target), chained, chain_caches)
        progress.status("Checking the LM head")
        yield from self._alone(self._watching(stack.head))
        logits = stack.run_head(self.watch, chained) if chaining else None
        stack.release()
        yield from self._alone(self._watching(stack.pick))
        if logits is not None:
            yield from self._judged(
                self._watching(stack.logits), ends.end_to_end_tallies(stack, logits)
            )

    def _alone(self, watch: Watch, hasty: bool = False) -> Iterator[Check]:
        target, limit = watch.target, self._limit(watch.target)
        stack = next(stack for stack in self._stacks if stack.has(target))
        if target == stack.input:
            yield self._judge(watch, ends.input_tally(stack, joined(stack.run_input(watch)), limit))
        elif target.layer is not None:
            yield from self._stage(stack, watch, stack.new_caches(target.layer), hasty)
        elif target == stack.head:
            yield from self._judged(watch, ends.head_tallies(stack, watch, limit))
        else:
            yield self._judge(watch, ends.pick_tally(stack, watch))

    def _judged(self, watch: Watch, tallies: Iterable[Tally]) -> Iterator[Check]:
        return (self._judge(watch, tally) for tally in tallies)

    def _stage(
        self, stack: Stack, watch: Watch, caches: Tensors, hasty: bool = False
    ) -> Iterator[Check]:
        target = watch.target
        assert target.layer is not None
        index, (given, expected) = (
            stack.layers.index(target.layer),
            stack.stages(target.layer)[target.stage],
        )
        watch.choices = SelectionJudge(expected.selections, self._precision(target), adopt_all=True)
        tallies = StageTallies(
            expected,
            given,
            lambda rerun: stack.within(rerun).layers[index][target.stage],
            self._limit(target),
            watch.choices,
            len(self._trial.workload.tokens),
            # In FP32 few codes flip, so most rows are as exact as without W8A8.
            metrics.LOGIC_LIMIT if self._trial.twin == "w8a8" else None,
        )
        wanted = partial(self._is_worth_running, watch, caches)
        for step, output in stack.run_stage(watch, given, caches, wanted):
            tallies.add(step, output, watch.branches)
            suspect = hasty and tallies.past_a_fixed_limit(step)
            if suspect and not all(check.passed for check in self._judged(watch, tallies)):
                break
        self._tracker.chose(expected.selections, watch.sources)
        yield from self._judged(watch, tallies)

    def _is_worth_running(self, watch: Watch, caches: Tensors, phase: str) -> bool:
        """Short steps show whether a stage is like an earlier one, and whether it has a cache."""
        if phase == "short":
            return True
        first = self._first_to_launch.setdefault(frozenset(watch.kernels), watch.target)
        if first != watch.target and watch.target.layer not in self._trial.unlike:
            return False
        return phase != "long" or watch.has_used(caches.values())

    def _chain(self, stack: Stack, watch: Watch, hidden: Tensor, caches: Tensors) -> Tensor:
        target = watch.target
        # In FP32 a flipped near-tie would fail the logits; in BF16 the chain runs free.
        if self._trial.is_exact:
            steered = stack.stages(target.layer)[target.stage][1].selections
            watch.choices = SelectionJudge(steered, self._precision(target), adopt_all=False)
        return joined(stack.run_stage(watch, hidden, caches))

    def _precision(self, target: Target) -> torch.dtype:
        """The coarsest type that the stage rounds to."""
        spec = self._trial.network.spec
        return torch.int8 if spec.int8 and target.layer is not None else spec.dtype

    def _limit(self, target: Target) -> float:
        if self._trial.twin == "logic":
            return metrics.LOGIC_LIMIT
        return metrics.stage_limit(target.stage, self._precision(target), self._trial.trained)
