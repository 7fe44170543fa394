"""The measures outside the layers: of the input, the head, the pick, and the logits end to end."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.reference import Reference
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.judging.judge import TokenErrors
from zoo_runner.validation.judging.model_under_test import ModelUnderTest, joined
from zoo_runner.validation.judging.observer import StageObserver

Errors = Callable[[Tensor, Tensor], Tensor]

_HEAD_ROWS = 133  # a tall tile and a ragged one, then a launch as short as a decode step
_SHORT_LAUNCH = 3
_MIDDLE_LAUNCH = 24  # for the row tile that is between the two in height
_SPARE_IDS = 3  # an embedding can have rows that no token has


def input_errors(model: ModelUnderTest, observer: StageObserver, limit: float) -> TokenErrors:
    ours = joined(model.run_input(observer))
    expected = model.reference.embedding[model.case.workload.reference_rows]
    return _token_errors("relative L2", metrics.relative_l2, ours, expected, limit)


def head_errors(
    model: ModelUnderTest, observer: StageObserver, limit: float
) -> Iterator[TokenErrors]:
    """A norm over the whole row would hide a few wrong logits, so each is judged alone too."""
    rows = _head_rows(model)
    cuts = [-_MIDDLE_LAUNCH - _SHORT_LAUNCH] * bool(model.case.plan.twin) + [-_SHORT_LAUNCH]
    launches = model.reference.input_of(None, "head")[rows].tensor_split(cuts)
    ours = torch.cat([model.run_head(observer, hidden) for hidden in launches if len(hidden)])
    for name, errors in (
        ("relative L2", metrics.relative_l2),
        ("largest difference", metrics.largest_difference),
    ):
        found = _token_errors(name, errors, ours, model.reference.logits[rows], limit)
        yield replace(found, noise=_noise(model, errors, rows))


def pick_errors(model: ModelUnderTest, observer: StageObserver) -> TokenErrors:
    """Each half of the rows has its own number of candidates, and the last row is picked alone."""
    logits, errors = model.reference.logits[_head_rows(model)], []
    launches = logits.tensor_split([len(logits) // 2, len(logits) - 1])
    for own, spare in zip(launches, (0, _SPARE_IDS, 0), strict=True):
        if len(own):
            candidates = max(1, logits.shape[1] - spare)
            scores = _with_best_ids_at_the_ends(own, candidates)
            picked = model.run_pick(observer, scores, candidates)
            errors.append(metrics.regret(scores[:, :candidates], picked))
    return TokenErrors("logit behind the best", torch.cat(errors), 0.0)


def end_to_end_errors(model: ModelUnderTest, ours: Tensor) -> Iterator[TokenErrors]:
    """FP32 is judged logit by logit. The other limits are for a whole, trained model in BF16."""
    network = model.case.network
    whole = model.case.trained and model.layers == network.layers and not network.spec.int8
    judged = whole or model.case.is_exact

    def measured(
        name: str, errors: Errors, limit: float, summary: Callable[[Tensor], Tensor] = torch.max
    ) -> TokenErrors:
        found = _token_errors(name, errors, ours, model.reference.logits, limit if judged else None)
        noise = _noise(model, errors, slice(None))
        return replace(found, noise=noise, end_to_end=True, summary=summary)

    if model.case.is_exact:
        yield measured("largest difference", metrics.largest_difference, metrics.FP32_LOGIT_LIMIT)
        return
    top, name = metrics.top_logprob_differences, "top-8 logprob difference"
    yield measured("top token's regret", _regret, metrics.TOP_TOKEN_REGRET_LIMIT)
    yield measured(f"{name}, mean", top, metrics.MEAN_LOGPROB_LIMIT, torch.mean)
    yield measured(f"{name}, p99", top, metrics.P99_LOGPROB_LIMIT, _p99)


def _head_rows(model: ModelUnderTest) -> Tensor:
    """At the published widths the head costs as much as several layers, so it gets few rows."""
    return model.case.workload.reference_rows[: None if model.case.plan.twin else _HEAD_ROWS]


def _token_errors(
    name: str, errors: Errors, ours: Tensor, expected: Tensor, limit: float | None
) -> TokenErrors:
    metrics.require_shape(ours, expected)
    if not expected.any():
        return TokenErrors(name, torch.empty(0), limit, detail=metrics.ALL_ZERO)
    found = errors(ours, expected)
    detail = None if found.isfinite().all() else metrics.why_not_finite(ours, expected)
    return TokenErrors(name, found, limit, detail=detail)


def _noise(
    model: ModelUnderTest, errors: Errors, rows: Tensor | slice
) -> Callable[[Reference], Tensor]:
    return lambda rerun: errors(model.within(rerun).logits[rows], model.reference.logits[rows])


def _regret(ours: Tensor, expected: Tensor) -> Tensor:
    return metrics.regret(expected, ours.argmax(1))


def _p99(errors: Tensor) -> Tensor:
    return errors.flatten().sort().values[(errors.numel() * 99 - 1) // 100]


def _with_best_ids_at_the_ends(logits: Tensor, candidates: int) -> Tensor:
    """Give every second row its best id near an end of the candidates, with no positive logit.

    An id past the candidates, which must never be picked, is better still.
    """
    planted = logits.clone()
    rows = planted[1::2]
    rows -= rows.amax(1, keepdim=True) + 2
    turn = torch.arange(len(rows))
    from_the_end = (turn // 2 % 16).clamp(max=candidates - 1)
    rows[turn, torch.where(turn % 2 == 0, candidates - 1 - from_the_end, from_the_end)] = -1.0
    rows[:, candidates:] = 0.0
    return planted
