"""Run every specialisation and tiling at the model's real sizes, against its naive version.

The twin proves the naive versions against transformers, but it is thin, so it launches other graphs
than the model does.
"""

import json
import zlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.digest import digest_of
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_ascend.platforms import Emu, Platform
from zoo_core.errors import KernelError
from zoo_core.host import progress
from zoo_core.host.disk_cache import cached
from zoo_core.plugin.step import Chunk
from zoo_runner.checkpoint.reader import ShapesOnly
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.fusion import Launch
from zoo_runner.execution.launcher import Observer
from zoo_runner.execution.network import Network
from zoo_runner.execution.recorder import Event, launches_in
from zoo_runner.execution.source import Source
from zoo_runner.validation.cases.case import Target, first_like
from zoo_runner.validation.cases.real_size_steps import STEPS, RandomModel, chunks_of, targets_of
from zoo_runner.validation.coverage.goals import Goal, variant_of
from zoo_runner.validation.coverage.probe import Probe
from zoo_runner.validation.diagnosis.inspection import Finding
from zoo_runner.validation.expected.provenance import last_edit
from zoo_runner.validation.judging.metrics import AGAINST_NAIVE, FP32_LIMIT
from zoo_runner.validation.judging.naive import BF16_LIMIT, NaiveAnswer
from zoo_runner.validation.report import Check

_RESULTS = "checks.json"


@dataclass(frozen=True)
class PlannedLaunches:
    """One part of the model in one step, as a dry run saw it."""

    target: Target
    chunks: list[Chunk]
    launches: list[Launch]
    checked: frozenset[Graph] = frozenset()


class WrongLaunch(Exception):
    def __init__(self, check: Check, finding: Finding | None) -> None:
        self.check, self.finding = check, finding


class RealSizes:
    """The first rank's share of a network."""

    def __init__(self, source: Source, network: Network, seed: int) -> None:
        self.network = dry_network(replace(source, config=network.spec.config), network.build)
        self.network.launch.kernels, self._seed = network.launch.kernels, seed
        self.dry_model: RandomModel | None = None
        """None if the runner cannot run on shapes alone."""
        self.steps = list(self._dry_steps())
        rounds = network.spec.dtype == torch.bfloat16
        self.limit = BF16_LIMIT if rounds else FP32_LIMIT

    def _dry_steps(self) -> Iterator[PlannedLaunches]:
        """A step that cannot run on shapes alone is left out: the shape sweep warns of that."""
        dry = self.network
        with suppress(Exception):
            table, step = (
                dry.weights(ShapesOnly(dry.layout), "embedding"),
                dry.step(chunks_of([(2, 2)], 2)),
            )
            model = RandomModel(dry, dry.runner.embed(table, step).shape[1:], self._seed)
            for target in targets_of(dry):
                model.run(target, step)
            self.dry_model = model
        for shape in STEPS if self.dry_model else ():
            step = dry.step(chunks := chunks_of(shape, dry.config.context_limit))
            for target in targets_of(dry):
                events: list[Event] = []
                with suppress(Exception):
                    with dry.launch.recorder.recording(events.append):
                        model.run(target, step)
                    yield PlannedLaunches(target, chunks, launches_in(events))

    def plan(
        self, has_run: Callable[[str, Call], bool], only: Target | None = None
    ) -> dict[Target, list[PlannedLaunches]]:
        """The steps in which some graph is launched, or takes a branch, for the first time.

        A launch that `has_run` in the model's own run counts, unless the context could change it.
        """
        only = only and replace(only, layer=first_like(self.network, self.network, only.layer))
        steps = [step for step in self.steps if only in (None, step.target)]
        trace_ahead(call for step in steps for _, call in step.launches)
        probes: dict[Graph, tuple[Probe, set[Goal]]] = {}
        seen: set[Hashable] = set()
        planned: dict[Target, list[PlannedLaunches]] = {}
        for step in steps:
            checked = set()
            for name, call in step.launches:
                has_tables = any(tensor.dtype == torch.int32 for tensor in call.tensors)
                if has_run(name, call) and not (has_tables and step.target.layer is not None):
                    continue
                if (graph := trace(call)) not in probes:
                    probes[graph] = Probe(graph, set(), reached := set[Goal]()), reached
                probe, reached = probes[graph]
                probe.follow(call.tensors)
                shown = {graph, *((graph, goal) for goal in reached if goal.kind == "branch")}
                if not shown <= seen:
                    seen |= shown
                    checked.add(graph)
            if checked:
                planned.setdefault(step.target, []).append(
                    replace(step, checked=frozenset(checked))
                )
        return planned

    def checks(
        self, planned: dict[Target, list[PlannedLaunches]], platform: Platform
    ) -> Iterator[Check]:
        """Raises `WrongLaunch`. On `emu`, a part that passed runs again only if it changes."""
        checker = self.checker(platform)
        for target, steps in planned.items():
            if not isinstance(platform, Emu):
                yield from checker.run(target, steps)
                continue

            def make(folder: Path, target: Target = target) -> None:
                found = [vars(check) for check in checker.run(target, planned[target])]
                (folder / _RESULTS).write_text(json.dumps(found))

            code = last_edit("zoo_ascend"), last_edit("zoo_runner"), torch.__version__
            with cached((code, self._seed, target, [*map(_identity, steps)]), make) as folder:
                yield from (Check(**kept) for kept in json.loads((folder / _RESULTS).read_bytes()))

    def checker(self, platform: Platform) -> "Checker":
        assert self.dry_model
        model = RandomModel(self.network.on(platform), self.dry_model.row_shape, self._seed)
        return Checker(model, self.limit)


def _identity(step: PlannedLaunches) -> object:
    """Each launch's graph and sizes, and the values of the tables that the host made for it."""

    def described(tensor: torch.Tensor) -> object:
        values = b"" if tensor.is_meta else tensor.flatten().view(torch.uint8).numpy().data
        return tensor.shape, zlib.crc32(values)

    return [
        (
            name,
            digest_of(graph := trace(call)),
            graph in step.checked,
            [*map(described, call.tensors)],
        )
        for name, call in step.launches
    ]


class Checker(Observer):
    """Has each launch's naive answer ready before the launch, and compares the two after it."""

    checks, fused = True, False

    def __init__(self, model: RandomModel, limit: float) -> None:
        self._model, self._limit = model, limit
        self._wanted: frozenset[Graph] = frozenset()
        self._running: tuple[str, Call, NaiveAnswer | None] | None = None
        self._worst: dict[tuple[str, str], Check] = {}
        self.on_agreement: Callable[[NaiveAnswer], None] = lambda answer: None

    def run(self, target: Target, steps: list[PlannedLaunches]) -> list[Check]:
        """One check for each variant of a kernel."""
        progress.status(f"Running the {target.stage} at its real sizes")
        network, self._target, self._worst = self._model.network, target, {}
        for step in steps:
            self._wanted, self._running = step.checked, None
            try:
                with network.launch.observed_by(self), network.launch.recorder.recording(self._ran):
                    self._model.run(target, network.step(step.chunks))
            except KernelError as fault:
                if not self._running:
                    raise
                name, call, answer = self._running
                check = replace(self._check(name, call), metric="kernel fault", detail=str(fault))
                raise WrongLaunch(check, answer and Finding.of(name, answer, {})) from fault
        return [check for check in self._worst.values() if check.rows]

    def launching(self, name: str, call: Call) -> None:
        self._running = name, call, NaiveAnswer(call) if trace(call) in self._wanted else None

    def _ran(self, event: Event) -> None:
        if not (launches_in([event]) and self._running and (answer := self._running[2])):
            return
        name, call, _ = self._running
        actual = answer.outputs_of(call)
        for output, found in answer.differences(actual, self._limit):
            sizes = {"error": found.error, "limit": found.limit, "rows": found.compared_rows}
            check = replace(self._check(name, call), **sizes)  # type: ignore[arg-type]
            if found.rows:
                detail = f"at the model's real sizes, {check.launch} differs from its naive version"
                check = replace(check, detail=f"{detail} by {found.error:.3g}.", looks_like="logic")
                raise WrongLaunch(check, Finding.of(name, answer, actual, (output, found)))
            before = self._worst.setdefault(key := (name, variant_of(call)), check)
            self._worst[key] = max(before, check, key=lambda one: (one.rows > 0, one.error))
        self.on_agreement(answer)

    def _check(self, name: str, call: Call) -> Check:
        return Check(
            layer=self._target.layer,
            stage=self._target.stage,
            metric=AGAINST_NAIVE,
            error=float("inf"),
            limit=0.0,
            rows=0,
            kernels={name: call.signature.source},
            launch=f"{name}{variant_of(call)}",
        )
