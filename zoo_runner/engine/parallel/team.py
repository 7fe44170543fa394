"""The lead's view of the other ranks: start them, find out why one went, and stop them."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

import torch
import torch.distributed as dist

from zoo_ascend.platform import Platform
from zoo_core.errors import KernelError, ZooError
from zoo_core.host import progress
from zoo_core.host.cache import scratch_dir
from zoo_runner.engine.parallel.follower import LOST_A_PEER, Assignment
from zoo_runner.engine.parallel.link import (
    Link,
    launched_rank,
    launchers_store,
    require_a_free_process_group,
)

_POLL_SECONDS = 0.05
_SPIN_SECONDS = 1e-4
_LOOK_SECONDS = 1
_START_SECONDS = 600
_LAST_WORDS_SECONDS = 3


class Team:
    def __init__(self, assignment: Assignment, platform: Platform) -> None:
        require_a_free_process_group(platform)
        self._count = assignment.build.world_size
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._cleanup = ExitStack()
        progress.status(f"Starting {self._count} ranks")
        try:
            local = launched_rank() is None
            self._store = self._spawn() if local else launchers_store()
            self._store.set("assignment", pickle.dumps(assignment))
            self._await_ready()
            self.link = Link(self._store, 0, assignment.build, platform, local)
        except BaseException:
            self.close()
            raise

    def _spawn(self) -> dist.Store:
        folder = self._cleanup.enter_context(scratch_dir())
        threads = max(1, torch.get_num_threads() // self._count)
        for rank in range(1, self._count):
            self._processes[rank] = process = subprocess.Popen(
                [sys.executable, "-m", "zoo_runner.engine.parallel", str(rank)],
                cwd=folder,  # not the user's, from which `-m` would import
                stdin=subprocess.PIPE,  # it ends when this closes
                stdout=subprocess.DEVNULL,
                env={**os.environ, "OMP_NUM_THREADS": str(threads)},
                start_new_session=True,  # Ctrl-C is for the lead to handle
            )
            self._cleanup.enter_context(process)
        return dist.FileStore(str(folder / "store"))

    def _await_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._store.check([f"ready/{rank}" for rank in range(1, self._count)]):
            if failure := self.failure():
                raise failure
            if time.monotonic() > deadline:
                raise ZooError(f"the other ranks did not start within {_START_SECONDS} s")
            time.sleep(_POLL_SECONDS)

    def failure(self) -> ZooError | None:
        """The first cause, not the ranks that left because of it."""
        statuses = {rank: process.poll() for rank, process in self._processes.items()}
        for rank in range(1, self._count):
            if self._store.check([f"error/{rank}"]):
                in_a_kernel, message = pickle.loads(self._store.get(f"error/{rank}"))
                return (KernelError if in_a_kernel else ZooError)(f"rank {rank}: {message}")
        for rank, status in statuses.items():
            if status is not None and status != LOST_A_PEER:
                how = f"signal {signal.Signals(-status).name}" if status < 0 else f"status {status}"
                return ZooError(f"rank {rank} of {self._count} died, with {how}")
        return None

    def cause(self) -> ZooError | None:
        """`failure`, with time for a rank that is going to say why."""
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
        with suppress(RuntimeError):  # torchrun's store may have gone too
            while time.monotonic() < deadline:
                if failure := self.failure():
                    return failure
                time.sleep(_POLL_SECONDS)
        return None

    def why_disconnected(self, symptom: str) -> ZooError:
        unknown = ZooError(f"one of the {self._count} ranks died or cannot be reached: {symptom}")
        return self.cause() or unknown

    def wait(self, done: Callable[[], bool]) -> None:
        """HCCL does not notice a dead rank, so the lead watches the others while its card works."""
        next_look = time.monotonic() + _LOOK_SECONDS
        while not done():
            time.sleep(_SPIN_SECONDS)
            if time.monotonic() > next_look:
                if failure := self.failure():
                    raise failure
                self.link.send(("carry_on", (), ()))  # gloo does notice, on any host
                next_look = time.monotonic() + _LOOK_SECONDS

    def close(self) -> None:
        with self._cleanup:
            for process in self._processes.values():
                process.kill()
            if hasattr(self, "link"):
                self.link.close()
