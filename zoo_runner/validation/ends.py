"""The measures outside the layers: of the input, the head, the pick, and the logits end to end."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from zoo_core.reference import Reference
from zoo_runner.validation import metrics
from zoo_runner.validation.judge import Measure, Tally
from zoo_runner.validation.stack import Stack
from zoo_runner.validation.watch import Watch

Errors = Callable[[Tensor, Tensor], Tensor]

_HEAD_ROWS = 133  # a tall tile and a ragged one, then a launch as short as a decode step
_SHORT_LAUNCH = 3
_MIDDLE_LAUNCH = 24  # for the row tile that is between the two in height
_SPARE_IDS = 3  # an embedding can have rows that no token has


def input_tally(stack: Stack, ours: Tensor, limit: float) -> Tally:
    expected = stack.reference.embedding[stack.trial.workload.reference_rows]
    return _tally(Measure("relative L2", limit), metrics.relative_l2, ours, expected)


def head_tallies(stack: Stack, watch: Watch, limit: float) -> Iterator[Tally]:
    """A norm over the whole row would hide a few wrong logits, so each is judged alone too."""
    rows = _head_rows(stack)
    cuts = [-_MIDDLE_LAUNCH - _SHORT_LAUNCH] * bool(stack.trial.twin) + [-_SHORT_LAUNCH]
    launches = stack.reference.input_of(None, "head")[rows].tensor_split(cuts)
    ours = torch.cat([stack.run_head(watch, hidden) for hidden in launches if len(hidden)])
    for name, errors in (
        ("relative L2", metrics.relative_l2),
        ("largest difference", metrics.largest_difference),
    ):
        measure = Measure(name, limit, _noise(stack, errors, rows))
        yield _tally(measure, errors, ours, stack.reference.logits[rows])


def pick_tally(stack: Stack, watch: Watch) -> Tally:
    """Each half of the rows has its own number of candidates, and the last row is picked alone."""
    logits, errors = stack.reference.logits[_head_rows(stack)], []
    launches = logits.tensor_split([len(logits) // 2, len(logits) - 1])
    for own, spare in zip(launches, (0, _SPARE_IDS, 0), strict=True):
        if len(own):
            candidates = max(1, logits.shape[1] - spare)
            scores = _with_best_ids_at_the_ends(own, candidates)
            picked = stack.run_pick(watch, scores, candidates)
            errors.append(metrics.regret(scores[:, :candidates], picked))
    return Tally(Measure("logit behind the best", 0.0), torch.cat(errors))


def end_to_end_tallies(stack: Stack, ours: Tensor) -> Iterator[Tally]:
    """FP32 is judged logit by logit. The gate is for BF16's rounding of a whole, trained model."""
    network = stack.trial.network
    gated = stack.trial.trained and stack.layers == network.layers and not network.spec.int8
    judged = gated or stack.trial.is_exact

    def tally(
        name: str, errors: Errors, limit: float, summary: Callable[[Tensor], Tensor] = torch.max
    ) -> Tally:
        noise = _noise(stack, errors, slice(None))
        measure = Measure(name, limit if judged else None, noise, True, summary)
        return _tally(measure, errors, ours, stack.reference.logits)

    if stack.trial.is_exact:
        yield tally("largest difference", metrics.largest_difference, metrics.FP32_LOGIT_LIMIT)
        return
    top, name = metrics.top_logprob_differences, "top-8 logprob difference"
    yield tally("top token's regret", _regret, metrics.TOP_TOKEN_REGRET_LIMIT)
    yield tally(f"{name}, mean", top, metrics.MEAN_LOGPROB_LIMIT, torch.mean)
    yield tally(f"{name}, p99", top, metrics.P99_LOGPROB_LIMIT, _p99)


def _head_rows(stack: Stack) -> Tensor:
    """At the published widths the head costs as much as several layers, so it gets few rows."""
    return stack.trial.workload.reference_rows[: None if stack.trial.twin else _HEAD_ROWS]


def _tally(measure: Measure, errors: Errors, ours: Tensor, expected: Tensor) -> Tally:
    metrics.require_shape(ours, expected)
    if not expected.any():
        return Tally(measure, torch.empty(0), metrics.ALL_ZERO)
    found = errors(ours, expected)
    detail = None if found.isfinite().all() else metrics.why_not_finite(ours, expected)
    return Tally(measure, found, detail)


def _noise(stack: Stack, errors: Errors, rows: Tensor | slice) -> Callable[[Reference], Tensor]:
    return lambda rerun: errors(stack.within(rerun).logits[rows], stack.reference.logits[rows])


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
