"""The race check of many launches: one compile for each specialisation, and none if it is known."""

import hashlib
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import pydantic

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.graph.adapter import process, release
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import in_the_background, run_in_children, usable_cores
from zoo_ascend.graph.digest import digest_of
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_ascend.lowering import CompiledProgram, compile_job
from zoo_ascend.races.findings import LaunchCheck
from zoo_core.errors import ZooError
from zoo_core.host.disk_cache import cached, if_cached

Checks = list[LaunchCheck | ZooError]
"""For each launch its result, or why PyPTO could not compile or stitch it."""

_FILE = "races.json"
_FORMAT = pydantic.TypeAdapter(LaunchCheck)


def check_calls(calls: Sequence[Call]) -> Checks:
    pending = _Pending(calls)
    return pending.finish(list(run_in_children(pending.jobs)))


@contextmanager
def checking_calls(calls: Sequence[Call]) -> Iterator[Callable[[], Checks]]:
    """`check_calls`, beside the caller's own work. It yields a function that waits for the result.

    Until that is called, one core is left to the caller.
    """
    pending, cores = _Pending(calls), usable_cores()
    if not pending.jobs:
        yield partial(pending.finish, [])
        return
    waiting = mmap.mmap(-1, 1)  # a byte that the child shares

    def run(_: Path) -> list[Checks | ZooError]:
        return list(run_in_children(pending.jobs, lambda: cores if waiting[0] else cores - 1))

    def wait() -> Checks:
        waiting[0] = True
        return pending.finish(outcomes())

    with waiting, in_the_background(run, "checking for races") as outcomes:
        yield wait


def remember(graph: Graph, arguments: LaunchArguments, check: LaunchCheck) -> None:
    """Keep a result by the content of the traced graph, so that no later check compiles for it."""

    def write(folder: Path) -> None:
        (folder / _FILE).write_bytes(_FORMAT.dump_json(check))

    with cached(_key(graph, arguments), write):
        pass


def recall(graph: Graph, arguments: LaunchArguments) -> LaunchCheck | None:
    with if_cached(_key(graph, arguments)) as folder:
        return _FORMAT.validate_json((folder / _FILE).read_bytes()) if folder else None


class _Pending:
    def __init__(self, calls: Sequence[Call]) -> None:
        trace_ahead(calls)
        launches = [(call, LaunchArguments.of_call(call)) for call in calls]
        self._keys = [_key(trace(call), arguments) for call, arguments in launches]
        self._results: dict[object, LaunchCheck | ZooError] = {}
        groups = defaultdict(list)
        for key, (call, arguments) in dict(zip(self._keys, launches, strict=True)).items():
            if known := recall(trace(call), arguments):
                self._results[key] = known
            else:
                groups[digest_of(trace(call))].append((call, arguments))
        self._groups = list(groups.values())
        self.jobs = [
            compile_job(group[0][0], partial(_check_each, [own for _, own in group]))
            for group in self._groups
        ]

    def finish(self, outcomes: Sequence[Checks | ZooError]) -> Checks:
        for group, outcome in zip(self._groups, outcomes, strict=True):
            checks = [outcome] * len(group) if isinstance(outcome, ZooError) else outcome
            for (call, arguments), check in zip(group, checks, strict=True):
                self._results[_key(trace(call), arguments)] = check
                if isinstance(check, LaunchCheck):
                    remember(trace(call), arguments, check)
        return [self._results[key] for key in self._keys]


def _check_each(launches: Sequence[LaunchArguments], program: CompiledProgram) -> Checks:
    checks: Checks = []
    for arguments in launches:
        try:
            checks.append(program.check(arguments, program.stitch(arguments)))
        except ZooError as error:
            checks.append(error)
    return checks


def _key(graph: Graph, arguments: LaunchArguments) -> object:
    return "races", _checker_identity(), digest_of(graph), arguments.digest


@cache
def _checker_identity() -> str:
    """Of this checker's code, and of the runtime whose edges it reads."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.py")), here.with_name("stitching.py"), process.STITCH_LOG_SOURCE]
    builds = sorted((path.name, path.stat().st_size) for path in process.LIBRARIES.glob("*.so"))
    content = [path.read_bytes() for path in files], release.version(), builds
    return hashlib.sha256(repr(content).encode()).hexdigest()
