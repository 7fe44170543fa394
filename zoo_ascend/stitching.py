"""A launch's tasks and their edges, from running PyPTO's own runtime, as built for the host."""

import csv
import hashlib
import re
import signal
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal

import pypto

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.graph.adapter import process
from zoo_ascend.graph.child import run_in_child
from zoo_ascend.leaves import Lowered
from zoo_ascend.native import native_library
from zoo_core.errors import ZooError

Kind = Literal["cube", "vector", "hub"]  # a hub joins dependencies, and runs on no core
_KINDS: dict[str, Kind] = {"0": "vector", "1": "cube"}
_STALL_SECONDS = 30.0  # of CPU time
_FALSE_STARTS = 8


@dataclass(frozen=True)
class Task:
    leaf: int
    kind: Kind
    successors: tuple[int, ...]
    operands: tuple[str, ...]
    place: tuple[int, int] = (0, 0)  # its loop body's hash, and its number there


Stitch = dict[int, Task]
"""A batch of tasks, by their ids. The next batch starts when the last of these has ended."""


@dataclass
class StitchedLaunch:
    stitches: list[Stitch] = field(default_factory=list)
    body_logs: list[list[str]] = field(default_factory=list)
    """For each stitch, the runtime's description of each loop body, with its tasks' operands."""
    argument_at: dict[int, int] = field(default_factory=dict)
    """Each argument's index, by its address in those descriptions."""
    workspace_bytes: int = 0
    metadata_bytes: int = 0
    overflowed: bool = False
    """Whether the run was stopped at a stitch with more loop bodies than the runtime can hold."""


def stitch_log_library(needed_for: str) -> Path:
    source = process.STITCH_LOG_SOURCE
    key = f"stitch-log-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}"
    what = "the reader of PyPTO's stitches"
    return native_library(key, "libstitch_log.so", [str(source)], what=what, needed_for=needed_for)


def stitch(
    arguments: LaunchArguments, output: Path, lowered: Lowered, sink: Path, *, simulate: bool
) -> StitchedLaunch:
    """In a child that has compiled the kernel into `output`.

    PyPTO runs a compiled program only once, so each launch takes a copy of the process. Unless it
    is to `simulate`, that copy ends with the control flow, and leaves its answer in files.
    """
    log, topology = output / "stitches.log", output / "dyn_topo.txt"

    def run(most_seconds: float, _: Path) -> None:
        for file in (log, topology):  # a launch with no tasks writes no topology
            file.write_text("")
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, most_seconds)  # it fires while PyPTO holds the GIL
        process.log_stitches(sink, log, end_early=not simulate)
        tensors = arguments.stand_ins()  # named, since PyPTO keeps only their addresses
        process.run_control_flow([pypto.from_torch(tensor) for tensor in tensors], simulate)

    def attempt(most_seconds: float) -> StitchedLaunch:
        failure = ZooError("PyPTO's runtime did not run the launch")
        try:
            _run_past_a_false_start(partial(run, most_seconds), log)
        except ZooError as error:  # as when it ends early, with all that is needed in the log
            if simulate:
                raise
            failure = error
        *messages, last = log.read_text(errors="replace").split("\f")
        errors = [m.partition("!")[2] for m in (*messages, last) if "ErrCode" in m]
        if last not in ("end", "overflow"):
            raise ZooError(" ".join([str(failure), *errors[:1]]))
        launch = _read_log(messages)
        launch.stitches, launch.overflowed = _read_topology(topology, lowered), last == "overflow"
        if launch.stitches and not (launch.argument_at and all(launch.body_logs)):
            unknown = "this PyPTO's runtime does not log its tasks in a form that zoo knows"
            raise ZooError(" ".join([unknown, *errors[:1]]))
        return launch

    if not simulate:
        # On a busy host the schedulers now and then spin for ever, or give up, so it tries twice.
        with suppress(ZooError):
            return attempt(_STALL_SECONDS)
    return attempt(0)


def _run_past_a_false_start(job: Callable[[Path], None], log: Path) -> None:
    """On a host, CANN 9.2's schedulers may start before its control CPU has set up their queue."""

    def run() -> None:
        run_in_child(job, "running the launch's control flow")

    for _ in range(_FALSE_STARTS):
        try:
            return run()
        except ZooError as error:
            crashed = "exited with status 1" in str(error) and log.exists()
            if not crashed or re.search("#funcData|ErrCode", log.read_text(errors="replace")):
                raise
    return run()


def _read_log(messages: list[str]) -> StitchedLaunch:
    launch = StitchedLaunch()
    for message in messages:
        if "#funcData" in message:
            launch.body_logs[-1].append(message)
        elif "Finish build" in message:
            launch.body_logs.append([])
        elif found := re.search(r"Param (\d+) Input Slot \d+ = (\w+)", message):
            launch.argument_at[int(found[2], 16)] = int(found[1])
        elif found := re.search(r"Metadata=(\d+), workspaceSize=(\d+)", message):
            launch.metadata_bytes, launch.workspace_bytes = map(int, found.groups())
    return launch


def _read_topology(topology: Path, lowered: Lowered) -> list[Stitch]:
    stitches: dict[str, Stitch] = defaultdict(dict)
    with topology.open() as file:
        for row in csv.DictReader(file, restkey="more"):
            successors = tuple(map(int, filter(None, [row["successors"], *row.get("more", ())])))
            kind = _KINDS.get(row["coreType"], "hub")
            place = int(row["rootHash"]), int(row["opmagic"])
            operands = () if kind == "hub" else lowered.operands[place]
            task = Task(int(row["leafHash"]), kind, successors, operands, place)
            stitches[row["seqNo"]][int(row["taskId"])] = task
    return list(stitches.values())


def as_dot(stitches: list[Stitch]) -> str:
    """The task graph, for Graphviz."""
    lines = []
    leaves: dict[int, int] = {}
    for number, stitch in enumerate(stitches):
        for name, task in stitch.items():
            leaf = leaves.setdefault(task.leaf, len(leaves))
            lines.append(f'"{number}:{name}" [label="{task.kind} {leaf}"];')
            lines += [f'"{number}:{name}" -> "{number}:{other}";' for other in task.successors]
    return "\n".join(["digraph tasks {", *lines, "}\n"])
