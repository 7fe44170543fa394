"""The stand-in card's one queue of work. Work is done at once, unless a graph is capturing it."""

from collections.abc import Callable
from dataclasses import dataclass

from zoo_core.errors import ZooError

Work = Callable[[], object]


@dataclass
class Stream:
    synchronisations: int = 0
    """How often the host has waited for the card."""
    captured: list[Work] | None = None

    def submit(self, work: Work) -> None:
        if self.captured is None:
            work()
        else:
            self.captured.append(work)

    def synchronise(self, reason: str) -> None:
        if self.captured is not None:
            raise ZooError(f"{reason} waits for the card, which a graph's capture does not allow")
        self.synchronisations += 1


STREAM = Stream()
