"""Collect the discrete choices that transformers makes, one sequence after another."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from zoo_core.compat import SelectionLogCompat
from zoo_core.reference.activations import Selection
from zoo_core.reference.spill import Spill

# A router's score is one product of rounded inputs; an indexer's comes through several.
_ROUTER_ROUNDINGS, _INDEXER_ROUNDINGS = 2, 8
TOP_KEYS = "keys"


class SelectionLog(SelectionLogCompat):
    """Collects a reference's discrete choices, for `pre_norm_reference` to return."""

    def __init__(self) -> None:
        self._spill = Spill()
        self._names: dict[tuple[int, str], dict[str, int]] = defaultdict(dict)
        self._received: dict[tuple[int, str], set[str]] = defaultdict(set)

    def add(
        self,
        layer: int,
        stage: str,
        name: str,
        chosen: Tensor,
        scores: Tensor,
        roundings: int | None = None,
    ) -> None:
        """Add one sequence's rows, as in `Selection`.

        By default `roundings` is 8 for the choice that `TopKeys` reports, and 2 for any other.
        """
        usual = _INDEXER_ROUNDINGS if name == TOP_KEYS else _ROUTER_ROUNDINGS
        self._names[layer, stage][name] = roundings or usual
        self._spill.append((layer, stage, name, "chosen"), chosen.long())
        self._spill.append((layer, stage, name, "scores"), scores.float())

    def watch_softmax_router(self, layer: int, router: Any) -> None:
        """Log the experts of a router that returns its logits, its weights and its choice."""
        router.register_forward_hook(
            lambda _, inputs, output: self.add(layer, "mlp", "experts", output[2], output[0])
        )

    def add_top_keys(self, layer: int, chosen: Tensor, scores: Tensor) -> None:
        """Add the keys that a layer's indexer chose for one sequence, as `TopKeys` reports them."""
        self.add(layer, "attention", TOP_KEYS, chosen, scores)

    def add_received(self, layer: int, stage: str, name: str, rows: Tensor) -> None:
        """Add what earlier layers handed to a stage for one sequence, as in `StageReference`."""
        self._received[layer, stage].add(name)
        self._spill.append((layer, stage, name, "received"), rows)

    def received_by(self, layer: int, stage: str) -> dict[str, Tensor]:
        """What the stage was handed by name, with every sequence's rows."""
        return {
            name: _joined(self._spill.pieces((layer, stage, name, "received")), 0)
            for name in self._received[layer, stage]
        }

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
