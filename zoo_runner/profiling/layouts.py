"""The layouts, of tensor and data parallelism, in which a model fits its cards."""

import math
from dataclasses import replace

from zoo_core.errors import ZooError
from zoo_core.plugin.step import pages_for
from zoo_runner.engine.memory import Room, usable_bytes
from zoo_runner.engine.scheduler import STEP_TOKENS
from zoo_runner.execution.build import MOST_RANKS, Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.source import Source


class Layouts:
    """One model on cards of one size. A layout is the model's `Build` with other parallel sizes."""

    def __init__(self, source: Source, build: Build, card_gb: float) -> None:
        if not 1e-9 <= card_gb <= 1e6:  # nor is NaN
            raise ZooError(f"--card-gb must be above 0 and at most 1,000,000, not {card_gb}")
        self._source, self._build = source, build
        self.card_bytes = round(card_gb * 1e9)
        self.usable_bytes = usable_bytes(self.card_bytes)
        self._rooms: dict[Build, Room] = {}

    def room(self, layout: Build) -> Room:
        """Raises `ZooError` if the layout does not divide the model."""
        if layout not in self._rooms:
            network = dry_network(self._source, layout)
            self._rooms[layout] = Room.of(network, self.usable_bytes - network.model_bytes())
        return self._rooms[layout]

    def sequences(self, ranks: int, groups: int, context: int) -> int | None:
        """How many can run at once, or None if these sizes do not divide the model."""
        room = self._room_if_it_divides(ranks, groups)
        return groups * room.sequences(context) if room else None

    def fewest_cards(
        self, groups: int, sequences: int, context: int, most: int = MOST_RANKS
    ) -> int | None:
        """For so many sequences at once in so many groups, or None if `most` cards are too few."""
        ranks, each = 1, math.ceil(sequences / groups)
        while self.usable_bytes > 0 and each <= STEP_TOKENS and ranks * groups <= most:
            if (room := self._room_if_it_divides(ranks, groups)) is None:
                ranks += 1
                continue
            if room.sequences(context) >= each:
                return ranks * groups
            caches = each * (pages_for(context) * room.page_bytes + room.state_bytes)
            needed = self.usable_bytes - room.bytes + caches
            ranks = max(ranks + 1, math.ceil(ranks * needed / self.usable_bytes))  # no fewer can do
        return None

    def on_fewest_cards(self, sequences: int, context: int) -> list[Build]:
        """Every layout that runs so many sequences at once, on as few cards as any does."""
        cards, by_groups = MOST_RANKS, {}
        for groups in range(1, min(sequences, MOST_RANKS) + 1):
            by_groups[groups] = self.fewest_cards(groups, sequences, context, cards)
            cards = by_groups[groups] or cards
        return [self.layout(cards // n, n) for n, own in by_groups.items() if own == cards]

    def _room_if_it_divides(self, ranks: int, groups: int) -> Room | None:
        try:
            return self.room(self.layout(ranks, groups))
        except ZooError:
            return None

    def layout(self, ranks: int, groups: int) -> Build:
        return replace(self._build, tensor_parallel_size=ranks, data_parallel_size=groups)
