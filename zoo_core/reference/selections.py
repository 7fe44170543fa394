"""Collect the discrete choices that transformers makes, one sequence after another."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo_core.reference.activations import Selection
from zoo_core.reference.spill import Spill

# A router's score is one product of rounded inputs; an indexer's comes through several.
_ROUTER_ROUNDINGS, _INDEXER_ROUNDINGS = 2, 8


class SelectionLog:
    """Collects a reference's discrete choices, for `pre_norm_reference` to return."""

    def __init__(self) -> None:
        self._spill = Spill()
        self._names: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)

    def add(
        self,
        layer: int,
        stage: str,
        name: str,
        chosen: Tensor,
        scores: Tensor,
        roundings: int | None = None,
    ) -> None:
        """Add one sequence's rows, as in `Selection`. `roundings` is 8 for "keys", otherwise 2."""
        usual = _INDEXER_ROUNDINGS if name == "keys" else _ROUTER_ROUNDINGS
        self._names[layer, stage][name] = roundings or usual
        self._spill.append((layer, stage, name, "chosen"), chosen.long())
        self._spill.append((layer, stage, name, "scores"), scores.float())

    def watch_softmax_router(self, layer: int, router: Any) -> None:
        """Log the experts of a router that returns its logits, its weights and its choice."""
        router.register_forward_hook(
            lambda _, inputs, output: self.add(layer, "mlp", "experts", output[2], output[0])
        )

    @contextmanager
    def watching_top_k(self, modeling: ModuleType, indexers: Sequence[Any]) -> Iterator[None]:
        """Log each layer's indexer (or None), whose scores only `select_topk_indices` sees."""
        select, running = modeling.select_topk_indices, [0]

        def logged(scores: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            chosen: Tensor = select(scores, *args, **kwargs)
            self.add(running[-1], "attention", "keys", chosen[0], scores[0])
            return chosen

        for layer, indexer in enumerate(indexers):
            if indexer is not None:
                indexer.register_forward_pre_hook(lambda *_, layer=layer: running.append(layer))
        with patch.object(modeling, "select_topk_indices", logged):
            yield

    def of(self, layer: int, stage: str) -> dict[str, Selection]:
        """The stage's choices by name, with every sequence's rows."""
        return {
            name: Selection(
                chosen=_joined(self._spill.pieces((layer, stage, name, "chosen")), -1),
                scores=_joined(self._spill.pieces((layer, stage, name, "scores")), -torch.inf),
                roundings=roundings,
            )
            for name, roundings in self._names[layer, stage].items()
        }


def _joined(parts: list[Tensor], fill: float) -> Tensor:
    width = max(1, *(part.shape[1] for part in parts))
    return torch.cat([pad(part, (0, width - part.shape[1]), value=fill) for part in parts])
