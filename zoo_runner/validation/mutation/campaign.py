"""Plant one fault after another, and replay the part of a validation that meets each."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Any

from zoo_ascend.emu import Emu
from zoo_ascend.emu.liveness import pruned
from zoo_ascend.emu.program import Program
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.host.arguments import whole_number
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.validation.cases import setup, twin
from zoo_runner.validation.cases.case import Target
from zoo_runner.validation.cases.plan import LOGIC
from zoo_runner.validation.cases.settings import Settings
from zoo_runner.validation.cases.shape_sweep import SERVING, ShapeSweep
from zoo_runner.validation.coverage.goals import Goal
from zoo_runner.validation.coverage.probe import Probe
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.judging.comparison import Comparison
from zoo_runner.validation.mutation.faults import Fault, faults_in
from zoo_runner.validation.mutation.tilings import ShippedTilings

FORMAT_VERSION = 1
_SHARE_OF_TILINGS = 0.1  # their launches take far longer than the twin's


@dataclass(frozen=True)
class Line:
    kernel: str
    source: str


@dataclass(frozen=True)
class Survivor(Line):
    change: str


@dataclass(frozen=True)
class Outcome:
    model: str
    seed: int
    tried: int
    caught: int
    survivors: list[Survivor]
    unreached: list[Line]
    """Lines in paths that never run, where any fault would survive. None is planted there."""

    def to_json(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, **asdict(self)}


class _Seen:
    """Where a graph ran with no fault, and which of its paths."""

    def __init__(self, graph: Graph) -> None:
        self.targets: dict[Target, None] = {}
        self.taken: set[Goal] = set()
        self.probe = Probe(graph, set(), self.taken)


class _MutableEmu(Emu):
    """Runs a mutant in place of the graph that it was made from."""

    def __init__(self) -> None:
        self.mutant: dict[Graph, Program] = {}
        self.seen: dict[Graph, _Seen] = {}
        self.target: Callable[[], Target] | None = None

    def run(self, call: Call, checks: bool = False) -> None:
        graph = trace(call)
        if graph in self.mutant:
            self.mutant[graph].run(call.tensors)
            return
        super().run(call, checks)
        if self.target:
            seen = self.seen.get(graph) or self.seen.setdefault(graph, _Seen(graph))
            seen.targets[self.target()] = None
            seen.probe.follow(call.tensors)


def run_campaign(source: Source, build: Build, count: int, seed: int) -> Outcome:
    whole_number("count", count, 1)
    settings, emu = Settings(build, seed=seed), _MutableEmu()
    model = Network(source.plugin, source.config, build, emu)
    network = setup.twin_network(source, model, LOGIC)
    ShapeSweep(network).trace_ahead(SERVING)
    with (
        setup.twin_case(source, network, LOGIC, settings) as case,
        twin.small_arithmetic(),
        case.reference() as (reference, _),
    ):
        comparison = Comparison(case, reference, Tracker())
        emu.target = lambda: comparison.observer.target
        if wrong := next((check for check in comparison.run() if not check.passed), None):
            raise ZooError(
                f"{source.name} fails its validation at stage {wrong.stage} with no fault planted: "
                "`zoo run --validate` says more"
            )
        emu.target = None
        faults = [
            (graph, fault)
            for graph, seen in emu.seen.items()
            for fault in faults_in(pruned(graph), seen.taken)
        ]
        tilings = ShippedTilings.of(source, model, seed)
        chosen = list(islice(_shuffled(tilings.faults(), seed), int(count * _SHARE_OF_TILINGS)))
        chosen[:0] = islice(_shuffled(faults, seed), count - len(chosen))
        survivors: list[Survivor] = []
        for number, (graph, fault) in enumerate(chosen, start=1):
            progress.status(f"Mutant {number} of {len(chosen)}: {len(survivors)} survived so far")
            emu.mutant = {graph: (mutant := Program(fault.plant(), True))}
            if graph in tilings.answers:
                is_caught = tilings.catches(graph, mutant)
            else:
                is_caught = any(map(comparison.fails, emu.seen[graph].targets))
            if not is_caught:
                survivors.append(Survivor(graph.name, fault.source, fault.change))
    reached = {Line(graph.name, fault.source) for graph, fault in faults if fault.runs}
    lines = dict.fromkeys(Line(graph.name, fault.source) for graph, fault in faults)
    unreached = [line for line in lines if line not in reached]
    caught = len(chosen) - len(survivors)
    return Outcome(source.name, seed, len(chosen), caught, survivors, unreached)


def _shuffled(faults: list[tuple[Graph, Fault]], seed: int) -> Iterator[tuple[Graph, Fault]]:
    """Each kind of fault on each line of each kernel gets a turn, before any gets a second."""
    sites: dict[tuple[str, str, str], list[tuple[Graph, Fault]]] = defaultdict(list)
    for graph, fault in faults:
        if fault.runs:
            sites[graph.name, fault.source, fault.kind].append((graph, fault))
    generator, turns = random.Random(seed), list(sites.values())
    while turns := [site for site in turns if site]:
        generator.shuffle(turns)
        yield from (site.pop(generator.randrange(len(site))) for site in turns)
