"""Use the stand-in card in a fork: torch cannot forget a device, and imports are slow."""

import atexit
import os
import pickle
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
import torch

from zoo_ascend import stand_in
from zoo_ascend.graph.forking import fork
from zoo_runner.cli import main


def in_a_fork(job):
    """(result, stdout, stderr) of `job()`. An exception in it fails the test."""
    if hasattr(torch, "npu"):
        pytest.skip("torch-npu is loaded, so the stand-in cannot take the name npu")
    with tempfile.TemporaryDirectory() as folder:
        result, out, err = (Path(folder, name) for name in ("result", "out", "err"))
        if not (pid := fork()):
            try:
                atexit._clear()
                torch.set_num_threads(1)
                sys.stdout, sys.stderr = out.open("w", 1), err.open("w", 1)
                os.dup2(sys.stdout.fileno(), 1)
                os.dup2(sys.stderr.fileno(), 2)
                result.write_bytes(pickle.dumps(job()))
            except BaseException:
                traceback.print_exc()
            finally:
                atexit._run_exitfuncs()
                os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        assert result.exists(), f"status {status}\n{out.read_text()}\n{err.read_text()}"
        return pickle.loads(result.read_bytes()), out.read_text(), err.read_text()


def on_the_stand_in(job):
    """What `job()` returns, in a process that has the stand-in card."""

    def installed():
        stand_in.install()
        return job()

    return in_a_fork(installed)[0]


def zoo_exec(*arguments):
    """(status, stdout, stderr) of the command."""

    def run():
        sys.argv = ["zoo", "exec", *map(str, arguments)]
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0

    return in_a_fork(run)
