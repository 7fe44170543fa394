"""The goals of a whole validation, over all its kernels and runs."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from zoo_ascend.emu.liveness import pruned
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Graph
from zoo_core.plugin.kernel import Kernel
from zoo_core.reference import Selection
from zoo_runner.validation.coverage.goals import Goal, launch_goal
from zoo_runner.validation.coverage.probe import Probe
from zoo_runner.validation.report import Coverage, Uncovered


class Tracker:
    def __init__(self) -> None:
        self.reached: set[Goal] = set()
        self._goals: set[Goal] = set()
        self._probes: dict[Graph, Probe] = {}
        self._launched: set[tuple[str, Kernel, str]] = set()
        self._experts: dict[Goal, tuple[int, set[int]]] = defaultdict(lambda: (0, set()))

    def probe(self, graph: Graph) -> Probe:
        """From now on, this graph's goals count."""
        if graph not in self._probes:
            self._probes[graph] = Probe(pruned(graph), self._goals, self.reached)
        return self._probes[graph]

    def expect(self, goal: Goal, reached: bool = False) -> None:
        self._goals.add(goal)
        if reached:
            self.reached.add(goal)

    def may_launch(self, name: str, call: Call) -> None:
        self.expect(launch_goal(name, call))

    def launched(self, name: str, call: Call) -> None:
        """The launch was held to an answer."""
        if not self.has_launched(name, call):
            self._launched.add((name, call.kernel, call.specialisation))
            self.expect(launch_goal(name, call), reached=True)

    def has_launched(self, name: str, call: Call) -> bool:
        return (name, call.kernel, call.specialisation) in self._launched

    def chose(self, selections: Mapping[str, Selection], kernels: Mapping[str, str]) -> None:
        """A stage's kernels ran on these choices. Of those, the experts are a fixed set."""
        if experts := selections.get("experts"):
            name = next((name for name in kernels if "expert" in name), "experts")
            goal = Goal(name, kernels.get(name, ""), "choice", "some experts were never reached")
            count, chosen = self._experts[goal]
            chosen.update(experts.chosen.flatten().tolist())
            self._experts[goal] = max(count, experts.scores.shape[1]), chosen

    def coverage(self, why: Callable[[Goal], str | None]) -> Coverage:
        missed = [
            Uncovered(kernel=goal.kernel, source=goal.source, what=goal.what, why=why(goal))
            for goal in self._goals - self.reached
        ]
        for goal, (count, chosen) in self._experts.items():
            if unreached := count - len(chosen - {-1}):
                what = f"{unreached} of the {count} experts were never reached"
                missed.append(Uncovered(kernel=goal.kernel, source=goal.source, what=what))
        total = len(self._goals) + len(self._experts)
        missed.sort(key=lambda one: (one.kernel, one.source, one.what))
        return Coverage(covered=total - len(missed), total=total, uncovered=missed)
