"""PyPTO's full compile of a kernel: every pass, and the program that schedules its tasks.

The cores' own binaries need CANN, so they are built only on `npu`.
"""

import os
import shutil
import time
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pypto

from zoo_ascend.graph.buffers import enforce_buffers
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child, run_in_children
from zoo_ascend.graph.recording import record, trace, trace_ahead
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.headers import precompiled_header, use_header
from zoo_ascend.leaves import buffer_use, read_lowered
from zoo_core.errors import ZooError


@dataclass(frozen=True)
class CompiledKernel:
    """What a compile found."""

    name: str
    source: str
    seconds: float
    buffers: dict[str, int]
    """The most bytes that a task holds at once in `l0a`, `l0b`, `l0c`, `l1` and `vector`."""


@dataclass(frozen=True)
class CompileJob:
    call: Call
    dump_passes: Path | None = None  # a new folder for the graph before and after each pass
    dump_code: Path | None = None  # a folder for each task's device C++


def compile_fully(
    call: Call, dump_passes: Path | None = None, dump_code: Path | None = None
) -> CompiledKernel:
    (compiled,) = compile_all([CompileJob(call, dump_passes, dump_code)])
    return compiled


def compile_all(jobs: Sequence[CompileJob]) -> Generator[CompiledKernel, None, None]:
    """Compiles on every core, and yields in order."""
    header = precompiled_header("compiling a kernel")
    trace_ahead(job.call for job in jobs)
    for job in jobs:
        enforce_rules(trace(job.call))
        enforce_buffers(trace(job.call))
    doing = [f"compiling kernel {job.call.signature.name}" for job in jobs]
    children = [
        (partial(_compile, job, header), what) for job, what in zip(jobs, doing, strict=True)
    ]
    with closing(run_in_children(children)) as outcomes:
        for job, what, outcome in zip(jobs, doing, outcomes, strict=True):
            if isinstance(outcome, ZooError):
                raise outcome
            if job.dump_code:
                run_in_child(partial(_write_device_code, job.call, job.dump_code), what)
            yield outcome


def _compile(job: CompileJob, header: Path | None, folder: Path) -> CompiledKernel:
    def prepare(_: object) -> None:
        if job.dump_passes:
            pypto.set_pass_default_config(pypto.PassConfigKey.KEY_DUMP_GRAPH, True)

    use_header(header, folder)
    started, signature = time.perf_counter(), job.call.signature
    output = record(job.call, "program", prepare)
    seconds = round(time.perf_counter() - started, 2)
    if not any(output.glob("kernel_aicpu/*")):
        raise ZooError(f"PyPTO generated no program for kernel {signature.name}")
    if job.dump_passes:
        shutil.copytree(output, job.dump_passes)
    buffers = buffer_use(read_lowered(output).leaves.values())
    return CompiledKernel(signature.name, signature.source, seconds, buffers)


def _write_device_code(call: Call, destination: Path, folder: Path) -> None:
    # PyPTO writes the C++ only if it finds CANN and pto-isa's headers, though it opens neither.
    (folder / "include/pto").mkdir(parents=True)
    for variable in ("ASCEND_HOME_PATH", "PTO_TILE_LIB_CODE_PATH"):
        os.environ.setdefault(variable, os.environ["TILE_FWK_OUTPUT_DIR"])
    sources = list(record(call, "device code").glob("kernel_aicore/*.cpp"))
    if not sources:
        raise ZooError(f"PyPTO generated no device code for kernel {call.signature.name}")
    destination.mkdir(exist_ok=True)
    for source in sources:
        shutil.copy(source, destination)
