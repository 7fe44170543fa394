"""A validation's coverage: the goals that no graph shows, and why a goal was missed."""

from dataclasses import dataclass

from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.execution.network import Network
from zoo_runner.validation.cases import twin
from zoo_runner.validation.coverage.goals import Goal
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.report import Coverage, EngineRun, Twin


@dataclass(frozen=True)
class Summary:
    model: Network
    twins: list[Twin]
    engine: EngineRun | None
    longest: int
    """The longest sequence that was compared with transformers."""
    is_complete: bool
    """Whether the logic twin ran to its end, so that a goal that is left is out of reach."""

    def coverage(self, tracker: Tracker) -> Coverage:
        limit = self.model.config.context_limit
        lowered = {r.key: r.used for one in self.twins for r in one.reductions}
        for key, value in twin.thresholds(self.model.spec.config).items():
            if value < limit:
                what = f"no sequence was longer than {key}, which is {value:,}"
                passed = self.longest > lowered.get(key, value)
                tracker.expect(Goal("", "config.json", "threshold", what), passed)
        if run := self.engine:
            counts = {"replayed a step": run.replayed_steps}
            if limit > 3 * PAGE_SIZE:
                counts |= {"preempted": run.preemptions, "reused a prefix": run.cached_tokens}
            if self.model.spec.drafting:
                counts |= {"accepted a draft": run.accepted_drafts}
                counts |= {"rejected a draft": run.rejected_drafts}
            for what, count in counts.items():
                tracker.expect(Goal("", "", "engine", f"the engine never {what}"), count > 0)
        return tracker.coverage(self._why_missed)

    def _why_missed(self, goal: Goal) -> str | None:
        """Only what is known: which inputs were tried."""
        if not self.is_complete or goal.kind == "engine":
            return None
        if goal.kind == "value":
            return "no value did, from rows of any size and with large weights"
        if goal.kind == "launch":
            return "the model's own run did not, and it could not be held to a naive version"
        if self.longest == self.model.config.context_limit:
            return f"no step that was tried did, up to the context limit of {self.longest:,} tokens"
        return f"no step that was tried did, with sequences of up to {self.longest:,} tokens"
