"""Fork beside threads, and cut the child off from all of the parent's that it must not touch."""

import contextlib
import ctypes
import gc
import logging
import os
import signal
import stat
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from zoo_ascend.graph.adapter import process

_PR_SET_PDEATHSIG = 1
_STOPPING_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Python discards an exception raised in its fork hooks, so Ctrl-C there would be lost."""
    handlers = {number: signal.getsignal(number) for number in _STOPPING_SIGNALS}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    if threading.current_thread() is not threading.main_thread():
        handlers = {}  # they run in the main thread alone
    arrived: list[int] = []
    for number in handlers:
        signal.signal(number, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrival in arrived:
            signal.raise_signal(arrival)


def fork() -> int:
    # A compile in this process, as on a card, leaves PyPTO's two threads waiting for more. A child
    # would hand its work to them, and they are not forked.
    process.stop_compile_threads()
    # The child must never collect the parent's garbage: its finalisers would delete the parent's
    # files, or wait for threads that were not forked.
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


def isolate(folder: Path, keep: int) -> None:
    """In the child: write only to `folder`, and hold no socket or pipe but `keep`."""
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in _STOPPING_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    _release_connections(keep)
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork, and using it hangs
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A thread of the parent's may have held the old streams' locks.
    sys.stdout = sys.stderr = os.fdopen(log, "w", buffering=1)
    logging.root.handlers = []
    os.chdir(folder)
    os.environ["HOME"] = os.environ["PYPTO_HOME"] = str(folder)
    os.environ["ZOO_CACHE_DIR"] = str(folder)  # so that its own children's folders go with it
    # PyPTO puts this path in shell commands unquoted, so it must hold nothing of the user's.
    os.environ["TILE_FWK_OUTPUT_DIR"] = f"/proc/{os.getpid()}/cwd"
    process.abandon_compile()  # in case one failed in the parent


def _release_connections(keep: int) -> None:
    """Each is replaced, not closed, so that an object of the parent's never meets a reused one."""
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            mode = os.fstat(descriptor).st_mode
            if descriptor != keep and (stat.S_ISSOCK(mode) or stat.S_ISFIFO(mode)):
                os.dup2(nothing, descriptor)
