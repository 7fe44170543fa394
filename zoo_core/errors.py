"""The exceptions that zoo raises on purpose."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

PACKAGE_FOLDERS = tuple(
    f"{Path(__file__).parents[1]}/zoo_{name}/" for name in ("core", "ascend", "runner")
)
"""Where zoo's own code is, to tell its frames in a traceback from the user's."""


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong or doubtful in a kernel. docs/kernels.md lists the kinds."""

    kind: str
    source: str  # its file:line
    problem: str
    remedy: str = ""
    severity: Literal["error", "warning"] = "error"


class ZooError(Exception):
    """Bad input or a missing part of the environment. The message names the cause."""

    findings: Sequence[Finding] = ()
    """What the message says about a kernel, for a program to read."""

    def with_findings(self, findings: Sequence[Finding]) -> Self:
        self.findings = findings
        return self


class KernelError(ZooError):
    """A kernel went wrong as it ran. In a validation that is a verdict, not a failure to run."""


def first_line(error: BaseException) -> str:
    """A library's error, cut to the line that a user needs."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[0] if lines else type(error).__name__
