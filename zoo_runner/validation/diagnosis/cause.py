"""After a stage has failed: find the op at fault, or say where else to look."""

from dataclasses import dataclass, replace

from zoo_core.host import progress
from zoo_runner.validation.cases.case import Target
from zoo_runner.validation.diagnosis.inspection import Finding, Inspector
from zoo_runner.validation.judging.comparison import Comparison
from zoo_runner.validation.judging.metrics import AGAINST_NAIVE
from zoo_runner.validation.report import Check


@dataclass(frozen=True)
class Cause:
    checks: list[Check]
    """The run's checks, with what the search has shown."""
    finding: Finding | None = None
    advice: str | None = None


def find_cause(comparison: Comparison, checks: list[Check], failure: Check) -> Cause:
    progress.status("Looking for the wrong op")
    inspector = _inspect(comparison, failure)
    choice = inspector.other_choice if failure.metric.startswith("choice") else None
    if finding := inspector.wrong or choice:
        # An op that is wrong on its own inputs is no matter of rounding, however small the error.
        checks = [replace(c, looks_like="logic") if c is failure else c for c in checks]
        # It may have been wrong from its first launch on, within a loose limit.
        first = next((c for c in checks if finding.op.kernel in c.kernels), failure)
        if first.passed and (first.layer, first.stage) != (failure.layer, failure.stage):
            earlier = _inspect(comparison, first).wrong
            if earlier and earlier.difference and earlier.op.kernel == finding.op.kernel:
                checks.insert(checks.index(first), _as_check(earlier, first))
                finding = earlier
        return Cause(checks, finding)
    if unchecked := ", ".join(sorted(inspector.without_naive)):
        advice = f"No op was found wrong, but these have no naive version: {unchecked}."
    else:
        advice = (
            "Each op agrees with its naive version, so look at the weights, sizes and tables that "
            "the ops are given, at their order, and at what an op and its naive version share."
        )
    return Cause(checks, advice=advice)


def _inspect(comparison: Comparison, check: Check) -> Inspector:
    inspector = Inspector(comparison.case.network.platform)
    comparison.fails(Target(check.layer, check.stage), inspector)
    return inspector


def _as_check(finding: Finding, stage: Check) -> Check:
    assert finding.difference
    return Check(
        layer=stage.layer,
        stage=stage.stage,
        metric=AGAINST_NAIVE,
        error=finding.difference.error,
        limit=finding.difference.limit,
        rows=finding.difference.compared_rows,
        detail=f"{finding.op.kernel} differs from its naive version, so this looks like logic.",
        kernels=stage.kernels,
        looks_like="logic",
        twin=stage.twin,
    )
