"""The measures of one stage of a layer, gathered step by step."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.errors import KernelError
from zoo_core.reference import Reference, StageReference
from zoo_runner.validation.cases.workload import PlannedStep
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.judging.judge import Measure, TokenErrors
from zoo_runner.validation.judging.selections import SelectionJudge, selection_gaps


def _compare(found: TokenErrors, step: PlannedStep, ours: Tensor, expected: Tensor) -> None:
    metrics.require_shape(ours, expected)
    found.errors[step.rows] = errors = metrics.relative_l2(ours, expected)
    if not errors.isfinite().all():
        found.detail = found.detail or metrics.why_not_finite(ours, expected)


class StageErrors:
    """Everything that is measured of one stage: its choices, its branch and its output."""

    def __init__(
        self,
        expected: StageReference,
        given: Tensor,
        of: Callable[[Reference], StageReference],
        limit: float,
        choices: SelectionJudge,
        rows: int,
        median_limit: float | None = None,
    ) -> None:
        """`of` finds the same stage in a rerun of the reference."""
        self._expected, self._given, self._of, self._choices = expected, given, of, choices
        self._median_limit, self._rows_run = median_limit, 0
        self._gaps = {
            name: TokenErrors(self._choice(name), torch.zeros(rows)) for name in expected.selections
        }
        branch = Measure("relative L2 before mixing", limit, self._branch_noise)
        self._branch = TokenErrors(branch, torch.zeros(rows))
        self._output = TokenErrors(
            Measure("relative L2", limit, self._output_noise), torch.zeros(rows)
        )

    def __iter__(self) -> Iterator[TokenErrors]:
        """For the tokens that have run so far."""
        measured = [*self._gaps.values(), *([] if self._expected.added is None else [self._branch])]
        if torch.equal(self._expected.output, self._given):
            measured.append(TokenErrors(self._output.measure, torch.empty(0), metrics.ALL_ZERO))
        else:
            measured.append(self._output)
        if self._median_limit:
            median = Measure("relative L2, median", self._median_limit, summary=torch.median)
            measured.append(replace(self._output, measure=median))
        return (replace(found, errors=found.errors[: self._rows_run]) for found in measured)

    def past_a_fixed_limit(self, step: PlannedStep) -> bool:
        measured = (*self._gaps.values(), self._branch, self._output)
        return not all(t.errors[step.rows].max() <= (t.measure.limit or 0) for t in measured)

    def add(self, step: PlannedStep, output: Tensor, branches: list[Tensor]) -> None:
        expected, rows = self._expected, step.reference_rows
        self._rows_run = max(self._rows_run, int(step.rows.max()) + 1)
        for name, found in self._gaps.items():
            # A choice that the runner never reports is wrong.
            found.errors[step.rows] = self._choices.gaps.pop(name, torch.inf)
        if expected.added is not None:
            if len(branches) != 1:
                raise KernelError("the runner must call launch.added once a step")
            _compare(self._branch, step, branches[0].cpu(), expected.added[rows])
        given = self._given[rows]
        metrics.require_shape(output, given)
        # Judged on what the stage adds: the residual stream would hide an error.
        _compare(self._output, step, output - given, expected.output[rows] - given)

    def _choice(self, name: str) -> Measure:
        expected = self._expected.selections[name]

        def gaps(rerun: Reference) -> Tensor:
            theirs = self._of(rerun).selections[name].chosen
            found = selection_gaps(theirs, expected.chosen, expected.scores)
            return found[found.isfinite() & self._same_choices(rerun, before=name)]

        return Measure(f"choice of {name}", self._choices.limit(name), gaps)

    def _same_choices(self, rerun: Reference, before: str | None = None) -> Tensor:
        """Our side continues with the reference's choices, so a flipped one is not noise."""
        same = torch.ones(len(self._given), dtype=torch.bool)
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
