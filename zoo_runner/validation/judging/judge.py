"""Turn each row's error into a check: within its limit or not, and at which token."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zoo_core.reference import Reference
from zoo_runner.validation.cases.workload import Workload
from zoo_runner.validation.expected.noise import LOOSEST_RELATIVE_LIMIT, Noise
from zoo_runner.validation.judging.observer import StageObserver
from zoo_runner.validation.report import Check, TwinRun

_MEDIAN_SHARE = 0.25  # of a fixed limit, which is for the worst row


@dataclass(frozen=True)
class TokenErrors:
    """One metric's error for each of the workload's tokens, or for the first few."""

    metric: str
    errors: Tensor
    limit: float | None
    noise: Callable[[Reference], Tensor] | None = None
    """The same errors for a rerun of transformers, if rounding can explain them."""
    detail: str | None = None
    end_to_end: bool = False
    summary: Callable[[Tensor], Tensor] = torch.max

    @property
    def past_its_limit(self) -> bool:
        return bool(len(self.errors)) and not self.summary(self.errors) <= (self.limit or 0)


@dataclass
class Judge:
    workload: Workload
    noise: Noise
    twin: TwinRun | None
    failed: bool = False

    def __call__(self, observer: StageObserver, found: TokenErrors) -> Iterator[Check]:
        yield (check := self._check(observer, found))
        # One noisy row raises the limit of all, so the typical row is held to the typical noise.
        if check.limit_was_raised and found.limit and not found.end_to_end:
            metric, limit = f"{found.metric}, median", found.limit * _MEDIAN_SHARE
            typical = replace(found, metric=metric, limit=limit, summary=torch.median)
            yield self._check(observer, typical)

    def _check(self, observer: StageObserver, found: TokenErrors) -> Check:
        errors = found.errors
        check = Check(
            layer=observer.target.layer,
            stage=observer.target.stage,
            metric=found.metric,
            error=float(found.summary(errors)) if len(errors) else math.inf,
            limit=found.limit,
            rows=len(errors),
            detail=found.detail,
            kernels=dict(observer.sources),
            twin=self.twin,
        )
        if not check.passed and math.isfinite(check.error):
            check = self._allowing_noise(check, found)
        self.failed |= not check.passed
        return self._located(check, errors.flatten(1).amax(1) if errors.dim() > 1 else errors)

    def _allowing_noise(self, check: Check, found: TokenErrors) -> Check:
        # After a wrong stage, the logits are wrong whatever the noise is.
        if found.noise is None or (found.end_to_end and self.failed):
            return check
        rerun = self.noise.end_to_end if found.end_to_end else self.noise.stage_by_stage
        if rerun is None or not len(theirs := found.noise(rerun)):
            return check
        loosest = math.inf if found.end_to_end else LOOSEST_RELATIVE_LIMIT
        return self.noise.allowing(check, float(found.summary(theirs)), loosest)

    def _located(self, check: Check, errors: Tensor) -> Check:
        if not len(errors):
            return check
        limit = None if check.passed else check.limit
        check = replace(check, _row_errors=errors.tolist(), _lengths=self.workload.lengths)
        return replace(check, **located(errors, limit, self.workload.tokens))


def located(
    errors: Tensor, limit: float | None, tokens: Sequence[tuple[int, int]]
) -> dict[str, Any]:
    """A check's fields for the earliest token that is past the limit, or else for the worst.

    `tokens` has each row's sequence and position.
    """
    wrong = (
        (~(errors <= (torch.finfo().max if limit is None else limit))).nonzero().flatten().tolist()
    )
    row = min(wrong or [int(errors.argmax())], key=lambda row: tokens[row][1])
    place = dict(zip(("sequence", "position"), tokens[row], strict=True))
    return {**place, "token_error": float(errors[row]), "failed_rows": len(wrong)}
