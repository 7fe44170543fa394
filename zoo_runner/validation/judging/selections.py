"""The rule for discrete choices: ours may differ from the reference's only at a near-tie."""

from collections.abc import Mapping

import torch
from torch import Tensor

from zoo_core.reference import Reference, Selection

# FP32's own unit is 6e-8, but a score is a long sum, taken in another order.
_ROUNDING = {torch.bfloat16: 2.0**-8, torch.float32: 1e-5, torch.int8: 2.0**-7}
_TIE = 2e-6


def selection_gaps(ours: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """By how much the best candidate that we passed over beats the worst that we took.

    It is measured in the reference's scores, relative to the row's largest. A choice that is out
    of range, repeated or forbidden is infinitely wrong. Only as many of a row's choices count as
    the reference made.
    """
    wanted = (chosen >= 0).sum(1, keepdim=True)
    counted = torch.arange(ours.shape[1]) < wanted
    in_range = (ours >= 0) & (ours < scores.shape[1])
    taken = torch.zeros_like(scores, dtype=torch.int32)
    taken.scatter_add_(1, (ours * in_range).long(), (counted & in_range).int())
    worst_taken = scores.masked_fill(taken == 0, torch.inf).amin(1)
    best_left = scores.masked_fill(taken > 0, -torch.inf).amax(1)
    largest = scores.nan_to_num(neginf=0.0).abs().amax(1)
    gaps = torch.where(best_left > worst_taken, (best_left - worst_taken) / largest, 0.0)
    valid = ((taken > 0).sum(1) == wanted[:, 0]) & ~scores.isnan().any(1)
    return torch.where(valid, gaps, torch.inf)


def has_a_tie(reference: Reference, rows: slice) -> bool:
    """Whether in these rows FP32's rounding alone could decide some choice."""
    layers = [*reference.layers, *(reference.draft.layers if reference.draft else ())]
    for stage in (stage for layer in layers for stage in layer.values()):
        for selection in stage.selections.values():
            scores, count = selection.scores[rows], selection.chosen.shape[1]
            if count < scores.shape[1]:
                last, first_left = scores.topk(count + 1).values[:, -2:].T
                largest = scores.nan_to_num(neginf=0.0).abs().amax(1)
                if (last - first_left <= _TIE * largest).any():
                    return True
    return False


class SelectionJudge:
    """Sees a stage's choices step by step, and puts the reference's in their place.

    The stage's output can then be compared on every row, with no budget of outliers. Without
    `adopt_all`, only near-ties are replaced.
    """

    def __init__(
        self, expected: Mapping[str, Selection], dtype: torch.dtype, *, adopt_all: bool
    ) -> None:
        self._expected = expected
        self._rounding = _ROUNDING[dtype]
        self._adopt_all = adopt_all
        self.gaps: dict[str, Tensor] = {}  # of the latest step

    def limit(self, name: str) -> float:
        return self._expected[name].roundings * self._rounding

    def see(self, rows: Tensor, name: str, indices: Tensor) -> None:
        if name not in self._expected:
            return
        ours, chosen = indices.cpu().clone(), self._expected[name].chosen[rows]
        gaps = selection_gaps(ours, chosen, self._expected[name].scores[rows])
        self.gaps[name] = gaps
        adopted = ((gaps <= self.limit(name)) | self._adopt_all)[:, None] & (chosen >= 0)
        width = min(chosen.shape[1], ours.shape[1])
        ours[:, :width] = torch.where(adopted[:, :width], chosen[:, :width], ours[:, :width])
        indices.copy_(ours)
