"""A copy of this process that has compiled a kernel, and answers for it as a script runs on.

A script may change the globals that its kernel reads, so the compile cannot wait for its end. And
a `with pypto.function(...)` block is no function that a child could call: the copy runs it too.
"""

import atexit
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import Pipe
from typing import Any, TypeVar

import pypto

from zoo_ascend.graph.adapter import notes, process
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import timeout_seconds
from zoo_ascend.graph.diagnosis import logs_of, reason_from
from zoo_ascend.graph.forking import fork, isolate
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import record
from zoo_ascend.graph.slips import remedy_for
from zoo_ascend.headers import use_header
from zoo_ascend.lowering import CompiledProgram, Toolchain
from zoo_core.errors import Finding, ZooError
from zoo_core.host.cache import scratch_dir

Result = TypeVar("Result")

_MOST_COPIES = 4


class CompiledCopy:
    """Making one forks. Where `is_the_copy`, the kernel must be recorded within `compiling`."""

    def __init__(self) -> None:
        self._toolchain, self._held = Toolchain.build(), ExitStack()
        self._folder = self._held.enter_context(scratch_dir())
        ours, theirs = Pipe()
        self._parent, self._pid = os.getpid(), fork()
        self.is_the_copy = self._pid == 0
        self._pipe = self._held.enter_context(theirs if self.is_the_copy else ours)
        (ours if self.is_the_copy else theirs).close()

    @classmethod
    def of_call(cls, call: Call) -> "CompiledCopy":
        copy = cls()
        if copy.is_the_copy:
            with copy.compiling():
                record(call, "program")
        return copy

    @property
    def is_ours(self) -> bool:
        """A process that the script forks must not talk to its parent's copies."""
        return self._parent == os.getpid()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """It never returns: the rest of the script is for the parent alone."""
        try:
            isolate(self._folder, keep=self._pipe.fileno())
            use_header(self._toolchain.header, self._folder)
            process.forget_program()
            process.start_device()
            process.new_output_folder()
            notes.annotate_ops()
            pypto.set_host_options(compile_stage=pypto.CompStage.ALL_COMPLETE)
            pypto.set_verify_options(enable_pass_verify=False)
            pypto.set_options(runtime_options={"run_mode": int(pypto.RunMode.SIM)})
            started = time.perf_counter()
            yield
            graph, job = self._pipe.recv()
            program = CompiledProgram(graph, process.output_folder(), self._toolchain, started)
            while True:
                self._pipe.send(job(program))
                _, job = self._pipe.recv()
        except Exception as error:
            self._pipe.send(ZooError(str(error)))
        finally:
            os._exit(1)

    def apply(self, graph: Graph, job: Callable[[CompiledProgram], Result]) -> Result:
        """What `job` returns in the copy. It must be picklable."""
        answer: Any = ZooError("it crashed, or did not finish in time")
        with suppress(OSError):  # after a failed compile, the copy has answered and gone
            self._pipe.send((graph, job))
        with suppress(OSError, EOFError):
            if self._pipe.poll(timeout_seconds()):
                answer = self._pipe.recv()
        if isinstance(answer, ZooError):
            reason = reason_from(str(answer), logs_of(self._pid, self._folder / "log"))
            problem = f"PyPTO failed while compiling kernel {graph.name}: {reason}"
            finding = Finding("compile", graph.source, problem, remedy_for(reason))
            raise ZooError(problem).with_findings([finding])
        return answer  # type: ignore[no-any-return]

    def close(self) -> None:
        if not self.is_ours:
            return
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        self._held.close()


Compiled = Callable[[], CompiledCopy]
"""Gives a launch's copy, and makes it only then. It raises `ZooError` if there is no g++."""


class CompiledCopies:
    """The copies that were used last. Each holds a compile's memory, so only a few are kept."""

    def __init__(self) -> None:
        self._copies: dict[object, CompiledCopy] = {}
        atexit.register(self._keep, 0)

    def of(self, key: object, make: Compiled) -> CompiledCopy:
        copy = self._copies.pop(key, None)
        if not (copy and copy.is_ours):
            self._keep(_MOST_COPIES - 1)
            copy = make()
        self._copies[key] = copy
        return copy

    def _keep(self, count: int) -> None:
        while len(self._copies) > count:
            self._copies.pop(next(iter(self._copies))).close()
