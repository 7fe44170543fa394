"""The emulator, as a validation uses it."""

from zoo_ascend.emu import Emu
from zoo_ascend.emu.program import Program
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace
from zoo_runner.execution.fusion import FusedKernel
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.judging.accumulation import require_wide_accumulation


class WatchedEmu(Emu):
    """Tells a tracker what each launch exercised."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._programs: dict[tuple[Graph, bool], Program] = {}

    def run(self, call: Call, checks: bool = False) -> None:
        if isinstance(call.kernel, FusedKernel):  # its ops' own graphs have the goals
            super().run(call, checks)
            return
        graph = trace(call)
        probe = self._tracker.probe(graph)
        if (graph, checks) not in self._programs:
            if checks:
                require_wide_accumulation(graph)
            self._programs[graph, checks] = Program(probe.watched_graph, checks)
        self._programs[graph, checks].run(call.tensors)
        probe.follow(call.tensors)
