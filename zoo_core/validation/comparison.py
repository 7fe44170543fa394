"""Run our side a layer at a time, and judge each stage against the reference."""

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zoo_core.ascend.graph.call import Call
from zoo_core.errors import KernelError, ZooError
from zoo_core.host import progress
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.runner import Stage
from zoo_core.plugin.step import Step, Tensors
from zoo_core.reference import Reference, StageReference
from zoo_core.runtime.launcher import Observer
from zoo_core.runtime.network import Network
from zoo_core.validation import metrics
from zoo_core.validation.report import Check
from zoo_core.validation.selections import SelectionJudge
from zoo_core.validation.setup import Target
from zoo_core.validation.workload import Workload

_HEAD_ROWS = 133  # a tall tile and a ragged one, then a launch as short as a decode step


class Comparison(Observer):
    """Every stage runs twice: alone on the reference's input, and in a chain on our own."""

    def __init__(
        self,
        network: Network,
        checkpoint: Checkpoint,
        workload: Workload,
        reference: Reference,
        only: Target | None,
        trained: bool,
    ) -> None:
        self.only = only
        self.trained = trained
        self._launched: dict[str, str] = {}
        self.checks = True
        self._on_selection: Callable[[str, Tensor], None] = lambda name, indices: None
        self._branches: list[Tensor] = []
        self.network = network
        self.checkpoint = checkpoint
        self.workload = workload
        self.reference = reference
        self.steps = [(network.step(step.chunks), step.rows) for step in workload.steps]
        self._exact = network.spec.dtype == torch.float32 and not network.spec.int8
        self.layer: int | None = None
        self.stage = "embedding"

    @property
    def _precision(self) -> torch.dtype:
        """The coarsest type that the current stage rounds to."""
        spec = self.network.spec
        return torch.int8 if spec.int8 and self.layer is not None else spec.dtype

    def selected(self, name: str, indices: Tensor) -> None:
        self._on_selection(name, indices)

    def added(self, branch: Tensor) -> None:
        self._branches.append(branch)

    def launching(self, name: str, call: Call) -> None:
        self._launched[name] = call.signature.source

    def _enter(self, layer: int | None, stage: str) -> None:
        self.layer, self.stage, self._launched = layer, stage, {}

    def run(self) -> list[Check]:
        with self.network.launch.observed_by(self):
            return self._run()

    def _run(self) -> list[Check]:
        checks = []
        try:
            for check in self._one_stage(self.only) if self.only else self._checks():
                checks.append(check)  # noqa: PERF402  (those before a fault are kept)
        except KernelError as error:
            fault = replace(self._judge("kernel fault", torch.empty(0), 0.0), detail=str(error))
            checks.append(self._with_token(fault))
        return checks

    def _with_token(self, fault: Check) -> Check:
        """A fault stops at a line. Run on without the checks, to see which token it spoils."""
        if fault.layer is None:
            return fault
        self.checks = False
        with suppress(KernelError):
            for check in self._one_stage(Target(fault.layer, fault.stage)):
                if not check.passed:
                    return replace(check, detail=fault.detail, kernels=fault.kernels)
        return fault

    def _checks(self) -> Iterator[Check]:
        reference, runner = self.reference, self.network.runner
        weights = self.network.weights(self.checkpoint, "embedding")
        chained = self._over_steps(lambda step, _: runner.embed(weights, step))
        weights.clear()
        chained = yield from self._stack_checks(reference, 0, chained)
        # The gate's limits are for BF16's rounding of a whole, trained model's logits.
        whole = len(reference.layers) == len(self.network.layers)
        gated = self.trained and whole and not self.network.spec.int8
        yield from self._head_checks(reference, "head", chained, gated)
        if self.network.draft_layer is not None:
            yield from self._draft_checks(self.network.draft_layer)

    def _one_stage(self, target: Target) -> Iterator[Check]:
        """On the reference's input, so nothing before it needs to run."""
        network, reference, work, index = self.network, self.reference, self.workload, target.layer
        if target.layer == network.draft_layer and reference.draft:
            self.steps = [(network.step(s.chunks), s.rows) for s in work.draft_steps()]
            reference, index = reference.draft, 0
        given = [*reference.layers[index - 1].values()][-1].output if index else reference.embedding
        for name, expected in reference.layers[index].items():
            if name == target.stage:
                self._enter(target.layer, name)
                weights = network.weights(self.checkpoint, target.layer)
                caches = network.new_caches(target.layer, work.pages, work.slots)
                stage = network.stages(target.layer)[name]
                yield from self._check_stage(stage, given, expected, weights, caches)
            given = expected.output

    def _draft_checks(self, layer: int) -> Iterator[Check]:
        network, reference, hidden = self.network, self.reference.draft, self.reference.final_stream
        if reference is None:
            raise ZooError("the plugin's reference does not run the MTP layer")
        self.steps = [(network.step(s.chunks), s.rows) for s in self.workload.draft_steps()]
        self._enter(layer, "draft input")
        weights = network.weights(self.checkpoint, "draft")

        def join(step: Step, rows: Tensor) -> Tensor:
            return network.runner.draft_input(network.platform.place(hidden[rows]), weights, step)

        chained = yield from self._stack_checks(reference, layer, self._over_steps(join))
        yield from self._head_checks(reference, "draft_head", chained, gated=False)

    def _stack_checks(
        self, reference: Reference, first: int, chained: Tensor
    ) -> Generator[Check, None, Tensor]:
        """From the input of layer `first` to the last layer's output, which is returned."""
        expected, work = reference.embedding, self.workload
        yield self._judge_rows(chained, expected)
        for layer, references in enumerate(reference.layers, start=first):
            progress.status(f"Checking layer {layer + 1} of {first + len(reference.layers)}")
            stages = self.network.stages(layer)
            if list(stages) != list(references):
                raise ZooError(
                    f"layer {layer} has the stages {list(stages)} in the runner, "
                    f"but {list(references)} in the reference"
                )
            weights = self.network.weights(self.checkpoint, layer)
            caches = [self.network.new_caches(layer, work.pages, work.slots) for _ in range(2)]
            for name, stage in stages.items():
                self._enter(layer, name)
                given, expected = expected, references[name].output
                yield from self._check_stage(stage, given, references[name], weights, caches[0])
                # In FP32 a flipped near-tie would fail the logits; in BF16 the chain runs free.
                steered = references[name].selections if self._exact else {}
                judge = SelectionJudge(steered, self._precision, adopt_all=False)
                chained = self._run_stage(stage, chained, weights, caches[1], judge)
            del weights, caches
        return chained

    def _check_stage(
        self,
        stage: Stage,
        given: Tensor,
        expected: StageReference,
        weights: Tensors,
        caches: Tensors,
    ) -> Iterator[Check]:
        judge = SelectionJudge(expected.selections, self._precision, adopt_all=True)
        branches = self._branches = []
        alone = self._run_stage(stage, given, weights, caches, judge)
        for name, gaps in judge.gaps.items():
            yield self._judge(f"choice of {name}", gaps, judge.limit(name))
        if expected.added is not None:
            if len(branches) != len(self.steps):
                raise KernelError("the runner must call launch.added once a step")
            added = self._over_steps(lambda step, rows: branches.pop(0))
            yield replace(
                self._judge_rows(added, expected.added), metric="relative L2 before mixing"
            )
        # Judged on what the stage adds: the residual stream would hide an error.
        yield self._judge_rows(alone - given, expected.output - given)

    def _run_stage(
        self, stage: Stage, hidden: Tensor, weights: Tensors, caches: Tensors, judge: SelectionJudge
    ) -> Tensor:
        def run(step: Step, rows: Tensor) -> Tensor:
            self._on_selection = partial(judge.see, rows)
            return stage(self.network.platform.place(hidden[rows]), weights, caches, step)

        return self._over_steps(run)

    def _over_steps(self, run: Callable[[Step, Tensor], Tensor]) -> Tensor:
        """Run every step in order, and put the rows back in the reference's order."""
        result = None
        for step, rows in self.steps:
            output = run(step, rows).cpu()
            if result is None:
                result = output.new_full((len(self.workload.tokens), *output.shape[1:]), torch.nan)
            result[rows] = output
        assert result is not None
        return result

    def _head_checks(
        self, reference: Reference, part: Part, chained: Tensor, gated: bool
    ) -> Iterator[Check]:
        progress.status("Checking the LM head")
        runner, place = self.network.runner, self.network.platform.place
        head = partial(runner.logits, weights=self.network.weights(self.checkpoint, part))
        given, expected = reference.final_stream, reference.logits
        prefix = "" if part == "head" else "draft "
        self._enter(None, f"{prefix}head")
        # The head costs as much as several layers, and the chain below runs it on every row.
        launches = torch.split(given[:_HEAD_ROWS], _HEAD_ROWS - 3)
        alone = torch.cat([head(place(rows)).cpu() for rows in launches])
        yield self._judge_rows(alone, expected[:_HEAD_ROWS])
        logits = head(place(chained)).cpu()
        self._enter(None, f"{prefix}pick")
        picked = runner.pick(place(expected), expected.shape[1]).cpu().flatten()
        yield self._judge("logit behind the best", metrics.regret(expected, picked), 0.0)
        self._enter(None, f"{prefix}logits")
        if self._exact:
            errors = metrics.largest_difference(logits, expected)
            yield self._judge("largest difference", errors, metrics.FP32_LOGIT_LIMIT)
        else:
            for check in self._logit_gate(logits, expected):
                yield check if gated else replace(check, limit=None)

    def _logit_gate(self, logits: Tensor, expected: Tensor) -> Iterator[Check]:
        regret = metrics.regret(expected, logits.argmax(1))
        yield self._judge("top token's regret", regret, metrics.TOP_TOKEN_REGRET_LIMIT)
        differences = metrics.top_logprob_differences(logits, expected)
        ranked = differences.flatten().sort().values
        for name, value, limit in (
            ("mean", ranked.mean(), metrics.MEAN_LOGPROB_LIMIT),
            ("p99", ranked[(len(ranked) * 99 - 1) // 100], metrics.P99_LOGPROB_LIMIT),
        ):
            check = self._judge(f"top-8 logprob difference, {name}", differences.amax(1), limit)
            yield replace(check, error=float(value))

    def _judge_rows(self, ours: Tensor, expected: Tensor) -> Check:
        if ours.shape != expected.shape:
            raise KernelError(f"the output is {list(ours.shape)}, not {list(expected.shape)}")
        limit = metrics.stage_limit(self.stage, self._precision, self.trained)
        check = self._judge("relative L2", metrics.relative_l2(ours, expected), limit)
        if not expected.isfinite().all():
            return replace(check, detail="the reference has NaN or Inf")
        if not ours.isfinite().all():
            return replace(check, detail="the output has NaN or Inf, or a part was never written")
        if not expected.any():
            return replace(check, rows=0, detail="the reference is all zero, which proves nothing")
        return check

    def _judge(self, metric: str, errors: Tensor, limit: float) -> Check:
        sequence = position = None
        if len(errors):
            wrong = (~(errors <= limit)).nonzero().flatten().tolist() or [int(errors.argmax())]
            tokens = (self.workload.tokens[row] for row in wrong)
            sequence, position = min(tokens, key=lambda token: token[1])
        return Check(
            layer=self.layer,
            stage=self.stage,
            metric=metric,
            error=float(errors.max()) if len(errors) else torch.inf,
            limit=limit,
            rows=len(errors),
            sequence=sequence,
            position=position,
            kernels=dict(self._launched),
            _row_errors=errors.tolist(),
        )
