"""PyPTO's full compile of a kernel: every pass, and the program that schedules its tasks.

The cores' own binaries need CANN, so they are built only on `npu`.
"""

import os
import shutil
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import pypto

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.graph.adapter import notes
from zoo_ascend.graph.buffers import enforce_buffers
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child, run_in_children
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import record, trace, trace_ahead
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.headers import precompiled_header, use_header
from zoo_ascend.leaves import buffer_use, read_functions, read_lowered
from zoo_ascend.races.check import check_launch
from zoo_ascend.races.findings import LaunchCheck
from zoo_ascend.races.ports import Ports
from zoo_ascend.stitching import StitchedLaunch, stitch, stitch_log_library
from zoo_core.errors import ZooError

Result = TypeVar("Result")


@dataclass(frozen=True)
class CompiledKernel:
    """What a compile found."""

    name: str
    source: str
    seconds: float
    buffers: dict[str, int]
    """The most bytes that a task holds at once in `l0a`, `l0b`, `l0c`, `l1` and `vector`."""


@dataclass(frozen=True)
class Toolchain:
    """What a child needs from the cache folder, which its parent builds once."""

    header: Path | None
    stitch_log: Path

    @classmethod
    def build(cls, needed_for: str = "compiling a kernel") -> "Toolchain":
        return cls(precompiled_header(needed_for), stitch_log_library(needed_for))


class CompiledProgram:
    """In the child that has just compiled a kernel: its tasks' code, and its launches."""

    def __init__(self, graph: Graph, output: Path, toolchain: Toolchain, started: float) -> None:
        self.seconds = round(time.perf_counter() - started, 2)
        if not any(output.glob("kernel_aicpu/*")):
            raise ZooError(f"PyPTO generated no program for kernel {graph.name}")
        functions = read_functions(output)
        self.graph, self.output, self._toolchain = graph, output, toolchain
        self.lowered = read_lowered(functions)
        self._ports = Ports(functions, graph.source)

    def stitch(self, arguments: LaunchArguments, *, simulate: bool = False) -> StitchedLaunch:
        """With `simulate`, PyPTO's own cost model then runs too."""
        sink = self._toolchain.stitch_log
        return stitch(arguments, self.output, self.lowered, sink, simulate=simulate)

    def check(self, arguments: LaunchArguments, launch: StitchedLaunch) -> LaunchCheck:
        return check_launch(self.graph, arguments, launch, self._ports)


def compile_job(
    call: Call, then: Callable[[CompiledProgram], Result], dump_passes: Path | None = None
) -> tuple[Callable[[Path], Result], str]:
    """A job for `run_in_children`. Compiling, timing and the race check all share this compile.

    `dump_passes` is a new folder for the graph before and after each pass.
    """
    toolchain, graph = Toolchain.build(), trace(call)

    def prepare(_: object) -> None:
        if dump_passes:
            pypto.set_pass_default_config(pypto.PassConfigKey.KEY_DUMP_GRAPH, True)

    def job(folder: Path) -> Result:
        use_header(toolchain.header, folder)
        notes.annotate_ops()  # so that each tile op has a line in the kernel's own source
        started = time.perf_counter()
        output = record(call, "program", prepare)
        if dump_passes:
            shutil.copytree(output, dump_passes)
        return then(CompiledProgram(graph, output, toolchain, started))

    return job, f"compiling kernel {graph.name}"


@dataclass(frozen=True)
class CompileJob:
    call: Call
    dump_passes: Path | None = None
    dump_code: Path | None = None  # a folder for each task's device C++
    launches: Sequence[LaunchArguments] = ()  # to check for races


def compile_fully(
    call: Call, dump_passes: Path | None = None, dump_code: Path | None = None
) -> CompiledKernel:
    ((compiled, _),) = compile_all([CompileJob(call, dump_passes, dump_code)])
    return compiled


def compile_all(
    jobs: Sequence[CompileJob],
) -> Generator[tuple[CompiledKernel, list[LaunchCheck]], None, None]:
    """Compiles on every core, and yields in order."""
    Toolchain.build()
    trace_ahead(job.call for job in jobs)
    for job in jobs:
        enforce_rules(trace(job.call))
        enforce_buffers(trace(job.call))
    children = [compile_job(j.call, partial(_inspect, j.launches), j.dump_passes) for j in jobs]
    with closing(run_in_children(children)) as outcomes:
        for job, (_, doing), outcome in zip(jobs, children, outcomes, strict=True):
            if isinstance(outcome, ZooError):
                raise outcome
            if job.dump_code:
                run_in_child(partial(_write_device_code, job.call, job.dump_code), doing)
            yield outcome


def _inspect(
    launches: Sequence[LaunchArguments], program: CompiledProgram
) -> tuple[CompiledKernel, list[LaunchCheck]]:
    graph, buffers = program.graph, buffer_use(program.lowered.leaves.values())
    checks = [program.check(arguments, program.stitch(arguments)) for arguments in launches]
    return CompiledKernel(graph.name, graph.source, program.seconds, buffers), checks


def _write_device_code(call: Call, destination: Path, folder: Path) -> None:
    # PyPTO writes the C++ only if it finds CANN and pto-isa's headers, though it opens neither.
    (folder / "include/pto").mkdir(parents=True)
    for variable in ("ASCEND_HOME_PATH", "PTO_TILE_LIB_CODE_PATH"):
        os.environ.setdefault(variable, os.environ["TILE_FWK_OUTPUT_DIR"])
    sources = list(record(call, "device code").glob("kernel_aicore/*.cpp"))
    if not sources:
        raise ZooError(
            f"PyPTO generated no device code for kernel {call.signature.name}. One that was built "
            "from source without CANN never does."
        )
    destination.mkdir(exist_ok=True)
    for source in sources:
        shutil.copy(source, destination)
