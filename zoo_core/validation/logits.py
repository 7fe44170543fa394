"""The measures of the head, of the greedy pick, and of the logits from end to end."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from zoo_core.reference import Reference
from zoo_core.validation import metrics
from zoo_core.validation.judge import Measure

Errors = Callable[[Tensor, Tensor], Tensor]
Logits = Callable[[Reference], Tensor]


def head_measures(
    ours: Tensor, expected: Tensor, of: Logits, limit: float
) -> Iterator[tuple[Measure, Tensor]]:
    """A norm over the whole row would hide a few wrong logits, so each is judged alone too."""
    for name, errors in (
        ("relative L2", metrics.relative_l2),
        ("largest difference", metrics.largest_difference),
    ):
        noise = partial(_of_rerun, errors, of, expected)
        yield Measure(name, limit, noise), errors(ours, expected)


def end_to_end_measures(
    ours: Tensor, expected: Tensor, of: Logits, *, exact: bool, gated: bool
) -> Iterator[tuple[Measure, Tensor]]:
    """FP32 is judged logit by logit. Otherwise the gate applies, or the figures are only shown."""

    def measure(
        name: str, errors: Errors, limit: float, summary: Callable[[Tensor], Tensor] = torch.max
    ) -> Measure:
        noise = partial(_of_rerun, errors, of, expected)
        return Measure(name, limit if exact or gated else None, noise, True, summary)

    if exact:
        largest = metrics.largest_difference
        yield (
            measure("largest difference", largest, metrics.FP32_LOGIT_LIMIT),
            largest(ours, expected),
        )
        return
    yield (
        measure("top token's regret", _regret, metrics.TOP_TOKEN_REGRET_LIMIT),
        _regret(ours, expected),
    )
    top = metrics.top_logprob_differences
    differences = top(ours, expected)
    name = "top-8 logprob difference"
    yield measure(f"{name}, mean", top, metrics.MEAN_LOGPROB_LIMIT, torch.mean), differences
    yield measure(f"{name}, p99", top, metrics.P99_LOGPROB_LIMIT, _p99), differences


def _of_rerun(errors: Errors, of: Logits, expected: Tensor, rerun: Reference) -> Tensor:
    return errors(of(rerun), expected)


def _regret(ours: Tensor, expected: Tensor) -> Tensor:
    return metrics.regret(expected, ours.argmax(1))


def _p99(errors: Tensor) -> Tensor:
    return errors.flatten().sort().values[(errors.numel() * 99 - 1) // 100]


def with_best_ids_at_the_ends(logits: Tensor, candidates: int) -> Tensor:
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
