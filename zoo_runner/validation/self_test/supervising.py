"""Run the probes in a process of their own, and go on in a new one after each that fails.

After a fault or a failed compile a process can launch no more, and a launch can also hang.
"""

import multiprocessing
import os
import signal
from collections.abc import Iterator, Mapping
from multiprocessing.connection import Connection

from zoo_ascend.graph.child import timeout_seconds
from zoo_ascend.npu import Npu
from zoo_ascend.platforms import select_platform
from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_runner.validation.self_test.finding import Finding, Group

_OPENING = "opening the card"
_MOST_FAILURES_IN_A_ROW = 5
_EXIT_SECONDS = 30


def findings(platform: str, device: int, groups: Mapping[str, Group]) -> Iterator[Finding]:
    """It gives up when the card cannot be opened, or when nothing works on it any more."""
    done: set[str] = set()
    failures = 0
    while True:
        for finding in _until_a_failure(platform, device, groups, done):
            done.add(finding.name)
            failures = failures + 1 if finding.status == "failed" else 0
            yield finding
        if _OPENING in done or groups.keys() <= done:
            return
        if failures >= _MOST_FAILURES_IN_A_ROW:
            yield Finding("the rest", "failed", f"not tried, after {failures} failures in a row")
            return


def _until_a_failure(
    platform: str, device: int, groups: Mapping[str, Group], done: set[str]
) -> Iterator[Finding]:
    """Adds each group to `done` as it ends."""
    # A card's context cannot cross a fork.
    context, timeout = multiprocessing.get_context("spawn"), timeout_seconds()
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=_work, args=(theirs, platform, device, groups, done))
    worker.start()
    theirs.close()
    doing = _OPENING
    try:
        while ours.poll(timeout):
            match ours.recv():
                case "starting", doing:
                    progress.status(f"Checking {doing}")
                case "ended", group:
                    done.add(group)
                case Finding() as finding:
                    yield finding
                case None:
                    worker.join(_EXIT_SECONDS)
                    return
        problem = f"it did not end within {timeout:g} s (ZOO_PYPTO_TIMEOUT sets the limit)"
    except EOFError:
        worker.join(_EXIT_SECONDS)
        status = worker.exitcode or 0
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        problem = f"it ended the process, with {how}"
    finally:
        worker.kill()
        worker.join()
        ours.close()
    yield Finding(doing, "failed", problem)


def _work(
    lead: Connection, platform: str, device: int, groups: Mapping[str, Group], done: set[str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle
    os.dup2(2, 1)  # CANN prints, and stdout is for results
    doing = _OPENING
    try:
        card = select_platform(platform, device)
        assert isinstance(card, Npu)
        for group in (group for group in groups if group not in done):
            lead.send(("starting", doing := group))
            for name, probe in groups[group]():
                if name not in done:
                    done.add(name)
                    lead.send(("starting", doing := name))
                    # Each step of a long check restarts the clock.
                    with progress.listening(lambda *_: lead.send(("working",))):
                        if finding := probe(card):
                            lead.send(finding)
                    lead.send(("starting", doing := group))
            lead.send(("ended", group))
    except Exception as error:  # whatever goes wrong on a card belongs in the report
        unexpected = f"{type(error).__name__}: {first_line(error)}"
        lead.send(
            Finding(doing, "failed", str(error) if isinstance(error, ZooError) else unexpected)
        )
    lead.send(None)
