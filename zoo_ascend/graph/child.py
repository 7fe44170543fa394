"""Run PyPTO's jobs in forked children.

After an error PyPTO's state is beyond repair, and some errors kill or hang the process. Forking
hands the child any kernel, closures and all, and the caller's tensors without a copy.
"""

import contextlib
import ctypes
import math
import os
import pickle
import select
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import psutil
import torch

from zoo_ascend.graph.diagnosis import failure, logs_of
from zoo_ascend.graph.forking import fork, isolate, signals_deferred
from zoo_ascend.graph.slips import causes, explain
from zoo_core.errors import Finding, ZooError
from zoo_core.host.cache import cache_dir, scratch_dir
from zoo_core.host.resources import available_memory

Result = TypeVar("Result")

DEFAULT_TIMEOUT_SECONDS = 600.0
_POLL_MILLISECONDS = 250
_SPARE_BYTES = 2**28
_ROOM_FOR_ANOTHER = 2**32
_MOST_CHILDREN = 8
_PROBE_BYTES = 2**20


def run_in_child(job: Callable[[Path], Result], doing: str) -> Result:
    """Return `job(folder)`. The folder takes all that PyPTO writes, and is removed afterwards."""
    (outcome,) = run_in_children([(job, doing)])
    if isinstance(outcome, ZooError):
        raise outcome
    return outcome


def run_in_children(
    jobs: Sequence[tuple[Callable[[Path], Result], str]], cores: Callable[[], int] | None = None
) -> Generator[Result | ZooError, None, None]:
    """As `run_in_child` for each (job, what it is doing), with a job on each free core at once.

    Yields each job's result or error, in order. Closing the iterator stops the children.
    """
    timeout, waiting = timeout_seconds(), deque(enumerate(jobs))
    running: dict[int, _Child] = {}
    done: dict[int, Any] = {}
    try:
        for wanted in range(len(jobs)):
            while wanted not in done:
                while waiting and _has_room(len(running), (cores or usable_cores)()):
                    number, (job, doing) = waiting.popleft()
                    running[number] = _Child(doing, timeout)
                    running[number].start(job)
                for number in _ended(running):
                    done[number] = running[number].outcome()
                    running.pop(number).close()
            yield done.pop(wanted)
    finally:
        for child in running.values():
            child.close()


@contextlib.contextmanager
def in_the_background(job: Callable[[Path], Result], doing: str) -> Iterator[Callable[[], Result]]:
    """Start a job that runs PyPTO only in children of its own, and so needs no time limit.

    It yields a function that waits for the result. Leaving the block stops the job.
    """

    def result() -> Any:
        while not _ended({0: child}):
            pass
        if isinstance(outcome := child.outcome(), ZooError):
            raise outcome
        return outcome

    with contextlib.closing(_Child(doing, math.inf)) as child:
        child.start(job)
        yield result


def usable_cores() -> int:
    """As many as torch may use, so that OMP_NUM_THREADS limits both."""
    return min(torch.get_num_threads(), _MOST_CHILDREN)


def _has_room(running: int, cores: int) -> bool:
    return not running or (running < cores and available_memory() > _ROOM_FOR_ANOTHER)


def _ended(running: Mapping[int, "_Child"]) -> list[int]:
    """Waits a moment for children to end, or to pass a limit."""
    poller = select.poll()  # select.select cannot take a descriptor past 1,023
    for child in running.values():
        poller.register(child.ended, select.POLLIN)
    closed = dict(poller.poll(_POLL_MILLISECONDS))
    return [n for n, child in running.items() if child.ended in closed or child.passed_a_limit()]


class _Child:
    def __init__(self, doing: str, timeout: float) -> None:
        self._doing, self._timeout = doing, timeout
        self._deadline = time.monotonic() + timeout
        self._overrun: str | None = None
        self._exit_status: int | None = None
        self._cleanup = contextlib.ExitStack()
        self.close = self._cleanup.close

    def start(self, job: Callable[[Path], object]) -> None:
        with signals_deferred():
            try:
                self._folder = self._cleanup.enter_context(scratch_dir())
            except OSError as error:
                raise _unusable_cache(error) from error
            self.ended, alive = os.pipe()
            self._cleanup.callback(os.close, self.ended)
            try:
                self._pid = fork()
                if self._pid == 0:
                    _child_main(job, self._folder, alive)
            finally:
                os.close(alive)
            self._cleanup.callback(self._reap)

    def passed_a_limit(self) -> bool:
        if time.monotonic() > self._deadline:
            self._overrun = f"within {self._timeout:g} s (ZOO_PYPTO_TIMEOUT sets the limit)"
        elif available_memory() < _SPARE_BYTES:  # a simulation that is stuck logs without end
            size = psutil.Process(self._pid).memory_info().rss
            self._overrun = f"before memory ran out, at {size / 1e9:.1f} GB"
        return self._overrun is not None

    def outcome(self) -> object:
        exit_status = self._reap()
        if self._overrun:
            return ZooError(f"PyPTO did not finish {self._doing} {self._overrun}")
        return _collect(self._folder, self._pid, exit_status, self._doing)

    def _reap(self) -> int:
        if self._exit_status is None:
            # The group holds the compilers that PyPTO started. An exiting child keeps its status.
            with signals_deferred():
                for kill in (os.killpg, os.kill):
                    with contextlib.suppress(ProcessLookupError):
                        kill(self._pid, signal.SIGKILL)
                self._exit_status = os.waitpid(self._pid, 0)[1]
        return self._exit_status


def timeout_seconds() -> float:
    text = os.environ.get("ZOO_PYPTO_TIMEOUT")
    if not text:
        return DEFAULT_TIMEOUT_SECONDS
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise ZooError(f"ZOO_PYPTO_TIMEOUT must be a positive number of seconds, not {text!r}")


def _collect(folder: Path, pid: int, exit_status: int, doing: str) -> object:
    if (folder / "result").exists():
        succeeded, symptom = pickle.loads((folder / "result").read_bytes())
        if succeeded:
            return symptom
    elif os.WIFSIGNALED(exit_status):
        symptom = f"it crashed with {signal.Signals(os.WTERMSIG(exit_status)).name}"
        if os.WTERMSIG(exit_status) == signal.SIGKILL:
            symptom += ", as when memory runs out"
    else:
        symptom = f"it exited with status {os.WEXITSTATUS(exit_status)}"
    try:  # on a full disk PyPTO fails in many ways, and names the cause in none
        (folder / "probe").write_bytes(bytes(_PROBE_BYTES))
    except OSError as error:
        return _unusable_cache(error)
    if isinstance(symptom, ZooError):
        return symptom
    finding = symptom if isinstance(symptom, Finding) else Finding("trace", "", symptom)
    return failure(doing, finding, logs_of(pid, folder / "log"))


def _unusable_cache(error: OSError) -> ZooError:
    return ZooError(
        f"cannot write to the cache folder {cache_dir('')}: {error.strerror}. "
        "Set ZOO_CACHE_DIR to another."
    )


def _child_main(job: Callable[[Path], object], folder: Path, alive: int) -> NoReturn:
    try:
        isolate(folder, keep=alive)
        inherited = sys.exception()  # what the parent was handling, if anything
        outcome: tuple[bool, object]
        try:
            outcome = (True, job(folder))
        except Exception as error:
            outcome = (False, _describe(error, inherited))
        flush_c_streams()
        (folder / "partial").write_bytes(pickle.dumps(outcome))
        (folder / "partial").rename(folder / "result")
    finally:
        os._exit(1)  # never back into the parent's stack, or its exit handlers


def _describe(error: BaseException, inherited: BaseException | None) -> ZooError | Finding:
    """zoo's own error, or else what can be said of the innermost one."""
    own = (cause for cause in causes(error, inherited) if isinstance(cause, ZooError))
    return next(own, None) or explain(error, inherited)


def flush_c_streams() -> None:
    ctypes.CDLL(None).fflush(None)
