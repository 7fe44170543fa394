"""Find the quickest choice of some settings' values."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product
from typing import Any

from zoo_ascend.platforms import Npu
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_runner.execution.fusion import Launch
from zoo_runner.profiling.kernels import try_profiles

Choice = dict[str, Any]
Measure = Callable[[Sequence[Choice]], Iterable[float | ZooError]]
"""Gives each choice's microseconds, or why it is dropped."""

WORTH_KEEPING = 0.99  # of the best time so far


@dataclass(frozen=True)
class Candidate:
    """One choice that was tried."""

    choice: Choice
    microseconds: float | None
    """None if it was dropped."""
    dropped: str | None = None
    """Why it cannot be used."""

    def __str__(self) -> str:
        outcome = self.dropped or f"{self.microseconds:,.1f} µs"
        return f"{described(self.choice)}: {outcome}"


def described(choice: Mapping[str, Any]) -> str:
    return ", ".join(f"{setting}={value}" for setting, value in choice.items())


def search(
    choices: Mapping[str, Sequence[Any]], measure: Measure, most_combinations: int
) -> list[Candidate]:
    """Every choice that was tried, in order. The first has each setting's first value.

    With more than `most_combinations`, it varies one setting at a time from the best so far.
    """
    table: list[Candidate] = []

    def attempt(wanted: Iterable[Choice]) -> None:
        new = [choice for choice in wanted if all(choice != one.choice for one in table)]
        for choice, time in zip(new, measure(new), strict=True):
            if isinstance(time, ZooError):
                table.append(Candidate(choice, None, " ".join(str(time).split())))
            else:
                table.append(Candidate(choice, time))
            progress.notice(f"Tried {table[-1]}")

    if math.prod(map(len, choices.values())) <= most_combinations:
        attempt(dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
        return table
    best = {setting: values[0] for setting, values in choices.items()}
    for setting, values in choices.items():
        attempt({**best, setting: value} for value in values)
        best = found.choice if (found := quickest(table, WORTH_KEEPING)) else best
    return table


def quickest(table: Iterable[Candidate], margin: float = 1.0) -> Candidate | None:
    """A later choice wins only if it takes less than `margin` times the time of an earlier one."""
    best, least = None, math.inf
    for candidate in table:
        if candidate.microseconds is not None and candidate.microseconds < margin * least:
            best, least = candidate, candidate.microseconds
    return best


def launch_times(launches: Sequence[Launch], card: Npu | None) -> Iterator[float | ZooError]:
    """Each launch's microseconds, unless it does not compile or it races.

    A child process compiles each first, so that a failure cannot spoil this one.
    """
    with closing(try_profiles(launches)) as profiles:
        for (_, call), profile in zip(launches, profiles, strict=True):
            if isinstance(profile, ZooError):
                yield profile
            elif profile.races:
                yield ZooError(f"it races: {profile.races[0]}")
            else:  # the stand-in card has no clock
                yield (card and card.microseconds(call)) or profile.microseconds
