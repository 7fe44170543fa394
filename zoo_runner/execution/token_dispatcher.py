"""Data parallelism: send each token to the ranks that hold its experts, and bring the results back.

The ranks of a group all have that group's tokens. So each rank serves the one that has its place
in every other group, and the groups then sum their ranks' parts as they do when they are alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from zoo_core.plugin.ranks import Dispatched, Ranks

Splits = Sequence[int]
"""A number of rows for each group."""
AllToAll = Callable[[Tensor, Tensor, Splits, Splits], None]
"""It takes what `torch.distributed.all_to_all_single` does."""


def all_to_all_(out: Tensor, rows: Tensor, received: Splits, sent: Splits, by: AllToAll) -> None:
    """As with `all_reduce_`, a `TorchFunctionMode` sees one torch call."""
    if has_torch_function((out, rows)):
        handle_torch_function(all_to_all_, (out, rows), out, rows, received, sent, by)
    else:
        by(out, rows, received, sent)


def among_equal_groups(out: Tensor, rows: Tensor, received: Splits, sent: Splits) -> None:
    """A dry run's all-to-all, in which every group sends what this one sends to the first."""
    if len(out) and not out.is_meta:
        out.copy_(rows[torch.arange(len(out)) % sent[0]])


@dataclass(frozen=True)
class TokenDispatcher:
    """What `Groups.dispatch` is."""

    all_to_all: AllToAll

    def __call__(
        self, ranks: Ranks, experts: int, x: Tensor, picks: Tensor, weights: Tensor
    ) -> Dispatched:
        groups, everyone, tokens = ranks.groups, ranks.everyone, len(x)
        each = experts // everyone.count
        # Each group has a copy of the tokens, and `wanted` has the rows of those that it is sent.
        wanted: Tensor | slice = slice(None)  # a graph fixes the splits, so then it is all
        sent: Splits = [tokens] * groups.count
        received = groups.rows
        if not groups.capturable:
            peers = torch.arange(ranks.index, everyone.count, ranks.count)
            by_group = (picks.cpu() // each == peers[:, None, None]).any(-1)
            wanted = by_group.flatten().nonzero()[:, 0].to(picks.device)
            sent = by_group.sum(1).tolist()
            received = self._received(sent, picks.device)

        def exchanged(own: Tensor, padding: int) -> Tensor:
            """Padded to all the groups' rows, so that the routing makes no new shapes."""
            out = own.new_full((sum(groups.rows), own.shape[1]), padding)
            rows = own.repeat(groups.count, 1)[wanted]
            all_to_all_(out[: sum(received)], rows, received, sent, self.all_to_all)
            return out

        def send_back(served: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            back = served.new_empty((sum(sent), served.shape[1]))
            all_to_all_(back, served[: sum(received)], sent, received, self.all_to_all)
            parts = served.new_zeros((groups.count * tokens, served.shape[1]))
            parts[wanted] = back
            rows = torch.arange(len(parts), dtype=torch.int32, device=picks.device)
            rows = rows.view(groups.count, tokens).T.contiguous()
            return parts, rows, weights.new_ones(rows.shape)

        another_ranks_expert = (everyone.index + 1) * each % experts
        padded = exchanged(x, 0), exchanged(picks, another_ranks_expert), exchanged(weights, 0)
        return Dispatched(*padded, send_back)

    def _received(self, sent: Splits, device: torch.device) -> Splits:
        counts, ones = torch.tensor(sent, dtype=torch.int32, device=device), [1] * len(sent)
        all_to_all_(received := torch.empty_like(counts), counts, ones, ones, self.all_to_all)
        return received.tolist()
