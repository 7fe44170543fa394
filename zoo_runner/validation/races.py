"""The race check in a validation. It compiles while the comparisons run."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from zoo_ascend.lowering import Toolchain
from zoo_ascend.races.findings import LaunchCheck, Race
from zoo_ascend.races.launches import Checks, checking_calls
from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_runner.engine.memory import WORKSPACE_BYTES
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.fusion import parts_of
from zoo_runner.execution.source import Source
from zoo_runner.profiling.step_races import VALIDATED_STEPS, StepLaunch, launches_of
from zoo_runner.validation.report import Check, RaceScope


@dataclass(frozen=True)
class RaceOutcome:
    scope: RaceScope
    races: list[Race] | None = None
    failures: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @classmethod
    def not_checked(cls, why: str) -> "RaceOutcome":
        return cls(RaceScope(not_checked=why))


@contextmanager
def checking_races(source: Source, build: Build) -> Iterator[Callable[[], RaceOutcome]]:
    """Start the check of the whole, published model. It yields a function that waits for it."""

    def outcome() -> RaceOutcome:
        if problem:
            return RaceOutcome.not_checked(problem)
        progress.status("Checking for races")
        return _outcome(steps, launches, checks())

    with ExitStack() as running:
        problem = None
        try:
            Toolchain.build("the race check")
            progress.status("Finding the launches that a card would make")
            network = dry_network(source, build, routed=True)
            steps = [step.described(network) for step in VALIDATED_STEPS]
            launches = launches_of(network, VALIDATED_STEPS)
            checks = running.enter_context(checking_calls([one.call for one in launches]))
        except ZooError as error:
            problem = first_line(error)
        except Exception as error:  # a runner may read values, and shapes have none
            problem = f"the runner cannot run on shapes alone: {first_line(error)}"
        yield outcome


def _outcome(steps: list[str], launches: list[StepLaunch], checks: Checks) -> RaceOutcome:
    pairs = list(zip(launches, checks, strict=True))
    errors = [" ".join(str(check).split()) for _, check in pairs if isinstance(check, ZooError)]
    checked = [(one, one.with_early_reads(c)) for one, c in pairs if isinstance(c, LaunchCheck)]
    races = list(dict.fromkeys(race for _, check in checked for race in check.races))
    if errors and not races:
        return RaceOutcome.not_checked(errors[0])
    names = list(dict.fromkeys(launch.name for launch, _ in checked))
    failures = [_failure(launch, check.races) for launch, check in checked if check.races]
    warnings = [str(race) for _, check in checked for race in check.harmless]
    warnings += [
        f"Launch {launch.name} takes {check.workspace_bytes / 1e9:.1f} GB of workspace, and zoo "
        f"plans a card's memory for {WORKSPACE_BYTES / 1e9:g} GB. Give its loop bodies less work."
        for launch, check in checked
        if check.workspace_bytes > WORKSPACE_BYTES
    ]
    scope = RaceScope(steps=steps, launches=names, count=len(checked))
    return RaceOutcome(scope, races, failures, list(dict.fromkeys(warnings)))


def _failure(launch: StepLaunch, races: list[Race]) -> Check:
    parts = parts_of(launch.name, launch.call)
    return Check(
        layer=launch.layer,
        stage=launch.name,
        metric="races",
        error=len(races),
        limit=0,
        rows=1,
        detail=f"it would race on a card, in {launch.step.name}. {races[0]}",
        kernels={name: call.signature.source for name, call in parts},
    )
