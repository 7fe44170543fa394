"""Find the reason for a failure in what PyPTO raised and logged."""

import re
from dataclasses import replace
from pathlib import Path

from zoo_ascend.graph.adapter.notes import MARK
from zoo_ascend.graph.slips import remedy_for
from zoo_core.errors import Finding, ZooError

_COLOUR_OR_NOTES = re.compile(rf"\x1b\[[0-9;]*m|{MARK}{{.*?}}")
_LOGGED_ERROR = re.compile(r"^\[ERROR\s*\].*?\[[\w.]+:\d+\](?:\[\w+\])*:?\s*(.+)$", re.MULTILINE)
_PARSER_LOCATION = re.compile(r"^\s*(?:ERROR|BUG)\s+(\S.*?:\d+):\d+", re.MULTILINE)
_NATIVE_FRAME = re.compile(r"\.so[\w.]*\(|\[0x[0-9a-f]+\]")
_LINES_KEPT = 3
_LINE_LENGTH = 400


def logs_of(pid: int, printed: Path) -> str:
    """With CANN, or if the caller imported pypto before zoo did, PyPTO logs in the home folder."""
    logs = [printed, *Path.home().glob(f"ascend/log/debug/*/pypto-*-{pid}_*.log")]
    return "\n".join(log.read_text(errors="replace") for log in logs if log.exists())


def failure(doing: str, finding: Finding, log: str) -> ZooError:
    """PyPTO's own words, from the exception and the log, and then the remedy."""
    where = finding.source and f"{finding.source}: "
    if finding.kind == "release":
        return ZooError(f"{where}{finding.problem}. {finding.remedy}").with_findings([finding])
    reason = reason_from(finding.problem, log, located=bool(where))
    finding = replace(finding, problem=reason, remedy=finding.remedy or remedy_for(reason))
    lines = [f"PyPTO failed while {doing}: {where}{reason}", finding.remedy]
    return ZooError("\n  ".join(filter(None, lines))).with_findings([finding])


def reason_from(symptom: str, log: str, *, located: bool = False) -> str:
    """A failed pass raises only "Run pass failed": why is in the log's first errors."""
    log = _COLOUR_OR_NOTES.sub("", log)
    lines = _readable(_COLOUR_OR_NOTES.sub("", symptom).splitlines())
    if not located and (location := _PARSER_LOCATION.search(log)):
        lines.append(f"at {location[1]}")
    # "Verify for" lines compare with goldens that are only placeholders.
    errors = [line for line in _LOGGED_ERROR.findall(log) if " Verify for " not in line]
    lines += [line for line in _readable(errors) if line not in symptom]
    return "\n  ".join(dict.fromkeys(lines))


def _readable(lines: list[str]) -> list[str]:
    kept = [line.strip() for line in lines if line.strip() and not _NATIVE_FRAME.search(line)]
    return [line[:_LINE_LENGTH] for line in kept[:_LINES_KEPT]]
