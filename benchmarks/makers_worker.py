"""What `makers.py` runs under `zoo exec`: one suite, with each test's outcome added to a log.

Each run of a test is a fork, since some tests leave PyPTO's options changed for those after them.
"""

import contextlib
import io
import json
import os
import re
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from _pytest.runner import runtestprotocol

from zoo_ascend.emu.program import Program
from zoo_ascend.stand_in import Launches
from zoo_core.errors import first_line

FOLDERS = {"models": "models", "ops": "python/tests/st"}
SCRIPTS = {"models": ["models/arctic/test_sum_lstm.py"], "ops": []}  # pytest finds no test in them


def zero_outputs(_: Launches, program: Program, tensors: Sequence[torch.Tensor]) -> None:
    for index in program.graph.written_arguments():
        tensors[index].detach().zero_()


def outcome_of(test: Callable[[], object]) -> str:
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        outcome = "passed"
        try:
            torch.manual_seed(0)
            np.random.seed(0)
            test()
        except pytest.skip.Exception:
            outcome = "skipped"
        except BaseException as error:
            outcome = f"{type(error).__name__}: {first_line(error)}"
        os.write(writer, outcome.encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        outcome = pipe.read()
    os.waitpid(pid, 0)
    return outcome or "it ended the process"


class Judge:
    """Also a pytest plugin. Tests that the log already holds are not run again."""

    def __init__(self, log: Path) -> None:
        log.touch()
        self.log, self.done = log, dict(map(json.loads, log.read_text().splitlines()))
        self.errors: list[BaseException] = []

    def judge(self, name: str, test: Callable[[], object]) -> None:
        if name in self.done:
            return
        if (outcome := outcome_of(test)) == "passed":
            with patch.object(Launches, "run", zero_outputs):
                outcome = "blind" if outcome_of(test) == "passed" else "counted"
        self.note(name, outcome)

    def note(self, name: str, outcome: str) -> None:
        with self.log.open("a") as file:
            print(json.dumps([name, outcome]), file=file)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.note(report.nodeid, report.longreprtext.splitlines()[-1])

    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if call.excinfo:
            self.errors.append(call.excinfo.value)

    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        def test() -> None:
            runtestprotocol(item, log=False)
            if self.errors:
                raise self.errors[0]

        self.judge(item.nodeid, test)
        return True


def run_script(script: Path, *arguments: str) -> str:
    with (
        patch.object(sys, "argv", [str(script), *arguments]),
        patch.object(sys, "path", [str(script.parent), *sys.path]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as ended:
            if ended.code:
                raise
    return printed.getvalue()


def main(tree: str, suite: str, log: str) -> None:
    judge = Judge(Path(log))
    if suite in FOLDERS:
        options = ["-p", "no:cacheprovider", "--continue-on-collection-errors", "--tb=line"]
        pytest.main([*options, str(Path(tree, FOLDERS[suite]))], plugins=[judge])
        for name in SCRIPTS[suite]:
            judge.judge(name, partial(run_script, Path(tree, name)))
        return
    # Each script lists the names of its examples, and runs the one that it is given.
    for script in sorted(Path(tree).glob("examples/*/**/*.py")):
        for example in dict.fromkeys(re.findall(r"\w+::\w+", run_script(script, "--list"))) or [""]:
            name = f"{script.relative_to(tree)} {example}"
            judge.judge(name, partial(run_script, script, *example.split()))


if __name__ == "__main__":
    main(*sys.argv[1:])
