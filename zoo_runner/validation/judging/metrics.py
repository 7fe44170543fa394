"""The errors that a verdict rests on, one for each token's row, and their fixed limits."""

import torch
from torch import Tensor

from zoo_core.errors import KernelError

FP32_LOGIT_LIMIT = 2e-4
TOP_TOKEN_REGRET_LIMIT = 0.20
MEAN_LOGPROB_LIMIT = 0.06
P99_LOGPROB_LIMIT = 0.20
LOGIC_LIMIT = 2e-4
FP32_LIMIT = 1e-3
AGAINST_NAIVE = "against the naive version"
ADDS_NOTHING = "the stage adds nothing in the reference"
ALL_ZERO = "the reference is all zero, which proves nothing"
_TOP_TOKENS = 8


def stage_limit(dtype: torch.dtype, trained: bool, mixes_tokens: bool) -> float:
    """On the relative L2 error. docs/validation.md says how these were calibrated."""
    if dtype == torch.float32:
        return FP32_LIMIT
    if dtype == torch.int8 and trained:  # its outliers make each flipped code count for more
        return 0.27 if mixes_tokens else 0.17
    if dtype == torch.int8:
        return 0.10
    return 0.05 if mixes_tokens else 0.03


def _infinite_where_not_finite(errors: Tensor, *sides: Tensor) -> Tensor:
    for side in sides:
        rows = side.flatten(1)  # its extremes show a NaN too, with no temporary of its size
        errors[~(rows.amax(1).isfinite() & rows.amin(1).isfinite())] = torch.inf
    return errors


def relative_l2(ours: Tensor, reference: Tensor) -> Tensor:
    """A row that should be zero has no error only if it is."""
    distance = (ours - reference).flatten(1).norm(dim=1)
    errors = torch.where(distance == 0, 0.0, distance / reference.flatten(1).norm(dim=1))
    return _infinite_where_not_finite(errors, ours, reference)


def largest_difference(ours: Tensor, reference: Tensor) -> Tensor:
    """Relative to the row's largest magnitude."""
    distance = (ours - reference).abs_().amax(1)
    largest = torch.maximum(reference.amax(1), -reference.amin(1))
    errors = torch.where(distance == 0, 0.0, distance / largest)
    return _infinite_where_not_finite(errors, ours, reference)


def require_shape(ours: Tensor, reference: Tensor) -> None:
    if ours.shape != reference.shape:
        raise KernelError(f"the output is {list(ours.shape)}, not {list(reference.shape)}")


def why_not_finite(ours: Tensor, reference: Tensor) -> str | None:
    if not reference.isfinite().all():
        return "the reference has NaN or Inf"
    if not ours.isfinite().all():
        return "the output has NaN or Inf, or a part was never written"
    return None


def regret(logits: Tensor, chosen: Tensor) -> Tensor:
    """How far, in nats, each row's chosen token is behind its best."""
    known = (chosen >= 0) & (chosen < logits.shape[1])
    behind = logits.amax(1) - logits.gather(1, (chosen * known).long()[:, None])[:, 0]
    return _infinite_where_not_finite(torch.where(known, behind, torch.inf), logits)


def top_logprob_differences(ours: Tensor, reference: Tensor) -> Tensor:
    """[rows, 8], over our own top tokens."""
    top = ours.topk(min(_TOP_TOKENS, ours.shape[1])).indices
    first, second = (side.gather(1, top) - side.logsumexp(1, True) for side in (ours, reference))
    return _infinite_where_not_finite((first - second).abs(), ours, reference)
