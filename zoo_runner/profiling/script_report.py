"""The JSON of `zoo exec --report`. docs/kernels.md describes each field."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from zoo_ascend.graph.adapter import release
from zoo_core.errors import Finding, ZooError
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.profiling.scripts import ScriptKernel

FORMAT_VERSION = 1

_AT_A_LINE = re.compile(r"(.*?:\d+): (.*)", re.DOTALL)


@dataclass(frozen=True)
class ScriptError:
    """The exception that ended a script."""

    type: str
    message: str
    source: str | None
    remedy: str


@dataclass(frozen=True)
class ScriptReport:
    checks: bool
    profile: bool
    status: int | None = None  # None until the script has ended
    error: ScriptError | None = None
    spellings: dict[str, str] = field(default_factory=dict)  # each with the CANN that it needs
    kernels: list[ScriptKernel] = field(default_factory=list)

    def write(self, file: Path) -> None:
        try:
            file.write_text(json.dumps(self.to_json(), indent=2, allow_nan=False) + "\n")
        except OSError as error:
            raise ZooError(f"cannot write {file}: {error.strerror}") from error

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "status": self.status,
            "error": self.error and asdict(self.error),
            "checks": self.checks,
            "profile": self.profile,
            "simulated": True,
            "pypto": release.version(),
            "needs": [{"cann": cann, "spelling": text} for text, cann in self.spellings.items()],
            "kernels": [self._kernel(kernel) for kernel in self.kernels],
        }

    def _kernel(self, kernel: ScriptKernel) -> dict[str, Any]:
        is_checked = kernel.examined and not kernel.unexamined
        return {
            "name": kernel.name,
            "source": kernel.source,
            "launches": kernel.log.launches,
            "findings": [_finding(finding) for finding in _findings(kernel)],
            "races": [asdict(race) for race in kernel.races] if is_checked else None,
            **(_times(kernel) if self.profile else {}),
        }


def _findings(kernel: ScriptKernel) -> list[Finding]:
    """Errors first."""
    texts = (text for profile, _ in kernel.timed for text in (*profile.warnings, *profile.advice))
    advice = (_advice(kernel, text) for text in texts)
    races = (race.finding for race in kernel.races)
    distinct = dict.fromkeys([*kernel.log.findings, *races, *kernel.unexamined, *advice])
    return sorted(distinct, key=lambda finding: finding.severity != "error")


def _advice(kernel: ScriptKernel, text: str) -> Finding:
    source, problem = found.groups() if (found := _AT_A_LINE.match(text)) else (kernel.source, text)
    return Finding("performance", source, problem, severity="warning")


def _finding(finding: Finding) -> dict[str, str]:
    return {
        "kind": finding.kind,
        "severity": finding.severity,
        "source": finding.source,
        "message": finding.problem,
        "remedy": finding.remedy,
    }


def _times(kernel: ScriptKernel) -> dict[str, Any]:
    """The first figures are of one launch: of the shapes that take the most time in all."""
    profiles = [
        {"launches": one.launches, "shapes": one.shapes, **one.profile.to_json()}
        for one in kernel.examined
        if one.profile
    ]
    if not profiles:
        empty = dict.fromkeys(["microseconds", "floor_microseconds", "bound", "total_microseconds"])
        return {**empty, "lines": [], "profiles": []}
    main, _ = kernel.timed[0]
    return {
        "microseconds": main.microseconds,
        "floor_microseconds": main.floor_cycles / CYCLES_PER_MICROSECOND,
        "bound": main.bound,
        "total_microseconds": kernel.total_microseconds,
        "lines": main.to_json().get("lines", []),
        "profiles": profiles,
    }
