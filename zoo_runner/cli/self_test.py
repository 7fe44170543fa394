"""`zoo doctor --card`: run the self-test, show it, and write it for a bug report."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from zoo_ascend.npu import STAND_IN, card_name, require_a_card, stand_in
from zoo_core.host.outputs import OutputFile
from zoo_core.host.privacy import anonymous
from zoo_runner.cli import terminal
from zoo_runner.validation.self_test import examining
from zoo_runner.validation.self_test.finding import Finding
from zoo_runner.validation.self_test.supervising import findings

_FORMAT_VERSION = 1


def check_card(
    versions: Mapping[str, str | None],
    pairing: Sequence[str],
    device: int,
    file: Path,
    as_json: bool,
) -> int:
    """The exit status."""
    if not stand_in():
        require_a_card()
    name = STAND_IN if stand_in() else "npu"
    report: dict[str, Any] = {
        "version": _FORMAT_VERSION,
        "platform": name,
        "card": card_name(device),
        "machine": platform.machine(),
        "versions": {key: value and anonymous(value) for key, value in versions.items()},
        "pairing": [anonymous(problem) for problem in pairing],
        "complete": False,
        "findings": [],
    }
    _write(file, report)
    found = []
    with terminal.showing_progress():
        for finding in findings(name, device, examining.groups()):
            found.append(finding)
            detail = finding.detail and anonymous(finding.detail)
            report["findings"].append(asdict(replace(finding, detail=detail)))
            _write(file, report)  # so that it outlives an interrupt, or a card that hangs the host
    report["complete"] = True
    _write(file, report)
    if as_json:
        terminal.print_json(report)
    else:
        _show(found, name)
        terminal.say(f"Attach {file} to a bug report. It names no user, host or folder.")
    return 0 if not any(map(_is_bad, found)) else 1 if any(map(_has_run, found)) else 2


def _is_bad(finding: Finding) -> bool:
    return finding.status in ("differs", "failed")


def _has_run(finding: Finding) -> bool:
    return finding.status in ("agrees", "differs", "timed")


def _write(file: Path, report: object) -> None:
    output = OutputFile(file, "--report", rb'\A\{\s*"version": \d+,\s*"platform": "npu')
    output.write(json.dumps(report, indent=2).encode() + b"\n")


def _show(found: Sequence[Finding], platform_name: str) -> None:
    if timed := [finding for finding in found if finding.simulated_microseconds]:
        rows = []
        for f in timed:
            times = f.measured_microseconds, f.simulated_microseconds, f.published_microseconds
            rows.append([f.name, *(f"{t:,.1f}" if t else "-" for t in times), f.detail or ""])
        terminal.table(["µs, with the launch", "measured", "simulated", "published", ""], rows)
    for finding in filter(_is_bad, found):
        lines = " ".join((finding.detail or "").split())
        terminal.say(f"{finding.name} {finding.status}: {lines}", "red")
    agreeing = [finding for finding in found if finding.status == "agrees"]
    for finding in (finding for finding in agreeing if finding.detail):  # the repeated steps
        terminal.say(f"{finding.name}: {finding.detail}.")
    agree = sum(not finding.detail for finding in agreeing)
    bad = sum(map(_is_bad, found))
    counts = f"kernels that agree with emu: {agree}. Kernels that differ or fail: {bad}."
    terminal.say(f"On {platform_name}, {counts}", "red" if bad else "green")
