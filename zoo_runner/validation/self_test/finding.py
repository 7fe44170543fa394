"""One check of the self-test, and its result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from zoo_ascend.npu import Npu

# Sums in another order can flip a rounding to BF16: one unit in the last place.
ROUNDED_LIMIT = 2**-7


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["agrees", "differs", "failed", "timed", "not timed"]
    detail: str | None = None
    error: float | None = None
    """The worst row's relative L2, among the floating-point results."""
    measured_microseconds: float | None = None
    simulated_microseconds: float | None = None
    published_microseconds: float | None = None


Probe = tuple[str, Callable[[Npu], Finding | None]]
"""A name, and a check that gives None if it does not apply to this machine."""
Group = Callable[[], Iterator[Probe]]
