"""Run one PyPTO job in a forked child.

After an error PyPTO's state is beyond repair, and some errors kill or hang the process. Forking
hands the child any kernel, closures and all, and the caller's tensors without a copy.
"""

import contextlib
import ctypes
import gc
import math
import os
import pickle
import re
import select
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TypeVar

import psutil
import torch

from zoo_core.ascend.graph.diagnosis import reason_from
from zoo_core.errors import ZooError
from zoo_core.host.cache import scratch_dir
from zoo_core.host.resources import available_memory

Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 600.0
_POLL_SECONDS = 0.5
_SPARE_BYTES = 2**28
_PR_SET_PDEATHSIG = 1


def run_in_child(job: Callable[[Path], Result], doing: str) -> Result:
    """Return `job(folder)`. The folder takes all that PyPTO writes, and is removed afterwards."""
    timeout = _timeout_seconds()
    with scratch_dir() as folder:
        ended, alive = os.pipe()
        pid = _fork()
        if pid == 0:
            _child_main(job, folder)
        os.close(alive)
        try:
            overrun = _wait(ended, pid, timeout)
        finally:
            os.close(ended)
            exit_status = _kill_and_reap(pid)
        if overrun:
            raise ZooError(f"PyPTO did not finish {doing} {overrun}")
        return _collect(folder, pid, exit_status, doing)  # type: ignore[return-value]


def _fork() -> int:
    """The child must never collect the parent's garbage: its finalisers would delete the parent's
    files, or wait for threads that were not forked.
    """
    collecting, pid = gc.isenabled(), None
    gc.disable()
    try:
        with warnings.catch_warnings():
            # Python warns of forking beside threads; the child uses none of the parent's.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
    finally:
        if pid == 0:
            gc.freeze()
        if collecting:
            gc.enable()
    return pid


def _wait(ended: int, pid: int, timeout: float) -> str | None:
    """Which limit the child passed, if any. A simulation that is stuck logs until memory ends."""
    deadline = time.monotonic() + timeout
    while not select.select([ended], [], [], min(_POLL_SECONDS, timeout))[0]:
        if time.monotonic() > deadline:
            return f"within {timeout:g} s (ZOO_PYPTO_TIMEOUT sets the limit)"
        if available_memory() < _SPARE_BYTES:
            return f"before memory ran out, at {psutil.Process(pid).memory_info().rss / 1e9:.1f} GB"
    return None


def _timeout_seconds() -> float:
    text = os.environ.get("ZOO_PYPTO_TIMEOUT")
    if not text:
        return DEFAULT_TIMEOUT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ZooError(f"ZOO_PYPTO_TIMEOUT must be a positive number of seconds, not {text!r}")


def _kill_and_reap(pid: int) -> int:
    # The group holds the compilers that PyPTO started. An exiting child keeps its own status.
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    return os.waitpid(pid, 0)[1]


def _collect(folder: Path, pid: int, exit_status: int, doing: str) -> object:
    if (folder / "result").exists():
        succeeded, value = pickle.loads((folder / "result").read_bytes())
        if succeeded:
            return value
        if isinstance(value, ZooError):
            raise value
        symptom = value
    elif os.WIFSIGNALED(exit_status):
        symptom = f"it crashed with {signal.Signals(os.WTERMSIG(exit_status)).name}"
        symptom += ", as when memory runs out" * (os.WTERMSIG(exit_status) == signal.SIGKILL)
    else:
        symptom = f"it exited with status {os.WEXITSTATUS(exit_status)}"
    # If the caller imported pypto before zoo did, its log is in the home folder.
    logs = [folder / "log", *Path.home().glob(f"ascend/log/debug/*/pypto-*-{pid}_*.log")]
    text = "\n".join(log.read_text(errors="replace") for log in logs if log.exists())
    raise ZooError(f"PyPTO failed while {doing}: {reason_from(symptom, text)}")


def _child_main(job: Callable[[Path], object], folder: Path) -> NoReturn:
    try:
        _isolate(folder)
        outcome: tuple[bool, object]
        try:
            outcome = (True, job(folder))
        except ZooError as error:
            outcome = (False, error)
        except Exception as error:
            outcome = (False, _describe(error))
        flush_c_streams()
        (folder / "partial").write_bytes(pickle.dumps(outcome))
        (folder / "partial").rename(folder / "result")
    finally:
        os._exit(1)  # never back into the parent's stack, or its exit handlers


def _isolate(folder: Path) -> None:
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork, and using it hangs
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    os.chdir(folder)
    os.environ["HOME"] = str(folder)
    # PyPTO puts this path in shell commands unquoted, so it must hold nothing of the user's.
    os.environ["TILE_FWK_OUTPUT_DIR"] = f"/proc/{os.getpid()}/cwd"


def _describe(error: BaseException) -> str:
    """The innermost error, and the last line of the kernel's own source that led to it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    machinery = re.compile(r"/pypto/|/zoo_core/ascend/|/contextlib.py$|^<")
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not machinery.search(frame.filename)]
    where = f"{own[-1].filename}:{own[-1].lineno}: " if own else ""
    return f"{where}{error or type(error).__name__}"


def flush_c_streams() -> None:
    ctypes.CDLL(None).fflush(None)
