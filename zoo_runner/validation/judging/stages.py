"""The measures of one stage of a layer, gathered step by step."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from zoo_core.errors import KernelError
from zoo_core.reference import Reference, StageReference
from zoo_runner.validation.cases.workload import PlannedStep
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.judging.judge import TokenErrors
from zoo_runner.validation.judging.selections import SelectionJudge, selection_gaps


class StageErrors:
    """Everything that is measured of one stage: its choices, its branch and its output."""

    def __init__(
        self,
        expected: StageReference,
        given: Tensor,
        of: Callable[[Reference], StageReference],
        choices: SelectionJudge,
        rows: int,
    ) -> None:
        """`of` finds the same stage in a rerun of the reference."""
        self._expected, self._given, self._of, self._choices = expected, given, of, choices
        self._rows_run = 0
        self._gaps = {name: torch.zeros(rows) for name in expected.selections}
        self._branch, self._output = torch.zeros(rows), torch.zeros(rows)
        self._detail: str | None = None

    def add(self, step: PlannedStep, output: Tensor, branches: list[Tensor]) -> None:
        expected, rows = self._expected, step.reference_rows
        self._rows_run = max(self._rows_run, int(step.rows.max()) + 1)
        for name, gaps in self._gaps.items():
            # A choice that the runner never reports is wrong.
            gaps[step.rows] = self._choices.gaps.pop(name, torch.inf)
        if expected.added is not None:
            if len(branches) != 1:
                raise KernelError("the runner must call launch.added once a step")
            self._branch[step.rows] = self._errors(branches[0].cpu(), expected.added[rows])
        given = self._given[rows]
        metrics.require_shape(output, given)
        # Judged on what the stage adds: the residual stream would hide an error.
        self._output[step.rows] = self._errors(output - given, expected.output[rows] - given)

    def _errors(self, ours: Tensor, expected: Tensor) -> Tensor:
        metrics.require_shape(ours, expected)
        errors = metrics.relative_l2(ours, expected)
        if not errors.isfinite().all():
            self._detail = self._detail or metrics.why_not_finite(ours, expected)
        return errors

    def so_far(self, limit: float, median_limit: float | None) -> Iterator[TokenErrors]:
        """For the tokens that have run."""
        ran = slice(self._rows_run)
        for name, gaps in self._gaps.items():
            noise = partial(self._choice_noise, name)
            yield TokenErrors(f"choice of {name}", gaps[ran], self._choices.limit(name), noise)
        measured = partial(TokenErrors, limit=limit, detail=self._detail)
        if self._expected.added is not None:
            yield measured("relative L2 before mixing", self._branch[ran], noise=self._branch_noise)
        if torch.equal(self._expected.output, self._given):
            measured = partial(measured, detail=self._detail or metrics.ADDS_NOTHING)
        yield measured("relative L2", self._output[ran], noise=self._output_noise)
        if median_limit:
            name = "relative L2, median"
            yield measured(name, self._output[ran], limit=median_limit, summary=torch.median)

    def _choice_noise(self, name: str, rerun: Reference) -> Tensor:
        theirs, expected = self._of(rerun).selections[name], self._expected.selections[name]
        gaps = selection_gaps(theirs.chosen, expected.chosen, expected.scores)
        return gaps[gaps.isfinite() & self._same_choices(rerun, before=name)]

    def _same_choices(self, rerun: Reference, before: str | None = None) -> Tensor:
        """Our side continues with the reference's choices, so a flipped one is not noise."""
        same = torch.ones(len(self._given), dtype=torch.bool)
        for name, handed in self._of(rerun).received.items():
            if not handed.is_floating_point():  # an earlier layer's choice
                same &= (handed.sort().values == self._expected.received[name].sort().values).all(1)
        for name, theirs in self._of(rerun).selections.items():
            if name == before:
                break
            expected = self._expected.selections[name].chosen
            same &= (theirs.chosen.sort().values == expected.sort().values).all(1)
        return same

    def _branch_noise(self, rerun: Reference) -> Tensor:
        theirs, expected = self._of(rerun).added, self._expected.added
        assert theirs is not None
        assert expected is not None
        return metrics.relative_l2(theirs, expected)[self._same_choices(rerun)]

    def _output_noise(self, rerun: Reference) -> Tensor:
        theirs, expected = self._of(rerun).output, self._expected.output
        errors = metrics.relative_l2(theirs - self._given, expected - self._given)
        return errors[self._same_choices(rerun)]
