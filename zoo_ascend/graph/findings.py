"""Raise or warn of what a check finds in a kernel."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from zoo_core.errors import Finding, KernelError

_warned: dict[str, Any] = {}  # by file, so that Python shows each warning once
_listeners: list[Callable[[Finding], None]] = []


class KernelWarning(UserWarning):
    """A kernel does something doubtful, which may yet be right on the card."""


def refusal(opening: str, findings: Iterable[Finding]) -> KernelError:
    """Its first line is `opening` and each problem. The remedies follow on lines of their own."""
    distinct = list(dict.fromkeys(findings))
    problems = "; ".join(f"{finding.source}: {finding.problem}" for finding in distinct)
    remedies = dict.fromkeys(finding.remedy for finding in distinct if finding.remedy)
    return KernelError("\n  ".join([f"{opening} {problems}", *remedies])).with_findings(distinct)


def warn(kernel: str, finding: Finding, text: str | None = None) -> None:
    for listener in _listeners:
        listener(replace(finding, severity="warning"))
    file, _, line = finding.source.rpartition(":")
    text = text or f"kernel {kernel}: {finding.problem}. {finding.remedy}".rstrip()
    registry = _warned.setdefault(file, {})
    warnings.warn_explicit(text, KernelWarning, file, int(line), registry=registry)


@contextmanager
def hearing_warnings(listener: Callable[[Finding], None]) -> Iterator[None]:
    """The listener gets each one, even where a script has silenced Python's warnings."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()
