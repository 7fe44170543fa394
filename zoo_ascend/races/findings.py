"""What the race check finds."""

from dataclasses import dataclass, field
from typing import Literal

from zoo_ascend.graph.findings import warn
from zoo_core.errors import Finding, KernelError

RaceKind = Literal[
    "read after write", "write after read", "write after write", "steering", "stitch overflow"
]

_VERBS = {
    "read after write": ("writes", "reads"),
    "write after read": ("reads", "writes"),
    "write after write": ("writes", "writes"),
}


@dataclass(frozen=True)
class Race:
    """Two accesses to the same memory that a card may make in either order."""

    kind: RaceKind
    """`steering` is a table that the launch writes, and reads for a bound, a branch or an offset.
    `stitch overflow` is more loop bodies in one stitch than PyPTO's runtime can hold."""
    tensor: str
    """Its name. Two arguments that share memory are named as `a/b`."""
    region: str
    """The elements that both reach, such as `[0:1, 0:5120]`."""
    first: str
    """The `file:line` of the access that program order puts first."""
    second: str
    """The `file:line` of the other."""
    cure: str
    assumption: str | None = None
    """What had to be assumed, where indices or offsets are known only as the launch runs."""
    kernel: str = ""

    @property
    def finding(self) -> Finding:
        memory = f"{self.tensor}{self.region}"
        if self.kind == "stitch overflow":
            problem = f"{self.first} puts more loop bodies in a stitch than PyPTO can hold"
        elif self.kind == "steering":
            problem = (
                f"{self.first} writes {memory}, and the control CPU reads it for {self.second} "
                "without waiting"
            )
        else:
            does, then = _VERBS[self.kind]
            problem = (
                f"{self.first} {does} {memory} and {self.second} {then} it, "
                "but nothing orders their tasks"
            )
        sentences = [f"{self.kind}: {problem}.", self.assumption]
        return Finding("race", self.second, " ".join(filter(None, sentences)), self.cure)

    def __str__(self) -> str:
        return f"kernel {self.kernel}, {self.finding.problem} {self.cure}".rstrip()


@dataclass(frozen=True)
class LaunchCheck:
    """The race check's result for one launch."""

    races: list[Race]
    harmless: list[Race] = field(default_factory=list)
    """Unordered writes of the same values, which waste time and change nothing."""
    workspace_bytes: int = 0
    """What PyPTO takes through torch for the launch."""
    metadata_bytes: int = 0
    """What PyPTO keeps outside torch for the compiled kernel."""

    def warn_of_harmless_writes(self) -> None:
        for race in self.harmless:
            warn(race.kernel, race.finding, str(race))

    def require_no_race(self) -> None:
        if self.races:
            error = KernelError("\n".join(map(str, self.races)))
            raise error.with_findings([race.finding for race in self.races])
