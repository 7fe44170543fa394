"""The shipped tilings' graphs, which only run at a model's real sizes, as targets for faults."""

from dataclasses import dataclass, field, replace

from zoo_ascend.emu import Emu
from zoo_ascend.emu.liveness import pruned
from zoo_ascend.emu.program import Program
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace
from zoo_core.errors import KernelError, ZooError
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.execution.tiles import tiling_of
from zoo_runner.validation.coverage.goals import Goal, variant_of
from zoo_runner.validation.coverage.probe import Probe
from zoo_runner.validation.judging.naive import NaiveAnswer
from zoo_runner.validation.judging.real_sizes import RealSizes, WrongLaunch
from zoo_runner.validation.mutation.faults import Fault, faults_in


@dataclass
class ShippedTilings:
    """Each graph with the launches in which a validation holds it to its naive version."""

    limit: float
    answers: dict[Graph, list[NaiveAnswer]] = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, model: Network, seed: int) -> "ShippedTilings":
        real = RealSizes(source, model, seed)
        tilings = cls(real.limit)
        for target, steps in real.plan(lambda _, call: not tiling_of(call.kernel)).items():
            checker = real.checker(Emu())
            checker.on_agreement = tilings._keep
            tiled = {trace(c) for step in steps for _, c in step.launches if tiling_of(c.kernel)}
            wanted = (replace(step, checked=step.checked & tiled) for step in steps)
            try:
                checker.run(target, [step for step in wanted if step.checked])
            except WrongLaunch as wrong:
                raise ZooError(f"with no fault planted, {wrong.check.detail}") from wrong
        return tilings

    def _keep(self, answer: NaiveAnswer) -> None:
        self.answers.setdefault(trace(answer.call), []).append(answer)

    def faults(self) -> list[tuple[Graph, Fault]]:
        found = []
        for graph, answers in self.answers.items():
            probe = Probe(graph, set(), taken := set[Goal]())
            for answer in answers:
                probe.follow(answer.call.tensors)
            variant = variant_of(answers[0].call)
            found += [
                (graph, replace(fault, change=f"{fault.change},{variant}"))
                for fault in faults_in(pruned(graph), taken)
            ]
        return found

    def catches(self, graph: Graph, mutant: Program) -> bool:
        for answer in self.answers[graph]:
            try:
                actual = answer.run_again(lambda call: mutant.run(call.tensors))
            except KernelError:
                return True
            if any(found.rows for _, found in answer.differences(actual, self.limit)):
                return True
        return False
