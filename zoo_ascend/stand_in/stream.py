"""The stand-in card's one queue of work. Work is done at once, unless a graph is capturing it."""

from collections.abc import Callable
from dataclasses import dataclass

from zoo_core.errors import ZooError, first_line

Work = Callable[[], object]


@dataclass
class Stream:
    synchronisations: int = 0
    """How often the host has waited for the card."""
    uploads: int = 0
    """How many copies have gone from the host to the card."""
    captured: list[Work] | None = None
    fault: str | None = None

    def submit(self, work: Work) -> None:
        if self.captured is None:
            work()
        else:
            self.captured.append(work)

    def submit_unawaited(self, work: Work) -> None:
        """As on a card, the host learns of a fault only when it waits, and every time it does."""

        def attempt() -> None:
            try:
                if self.fault is None:
                    work()
            except (ZooError, RuntimeError) as error:
                self.fault = first_line(error)

        self.submit(attempt)

    def synchronise(self, reason: str) -> None:
        if self.captured is not None:
            raise ZooError(f"{reason} waits for the card, which a graph's capture does not allow")
        self.synchronisations += 1
        if self.fault:
            raise RuntimeError(f"zoo's stand-in card faulted: {self.fault}")


STREAM = Stream()
