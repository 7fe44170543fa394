"""Check the listed models for races, at their published widths.

Usage: python benchmarks/races.py [MODEL...]

It exits with 1 if it finds a race, or a launch whose workspace is more than zoo plans for.
"""

import sys
import time
from collections.abc import Iterator, Sequence

from zoo_core.discovery.registry import Registry
from zoo_core.errors import ZooError
from zoo_runner.engine.memory import WORKSPACE_BYTES
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.step_races import MIXED, RAGGED_PREFILL, check_steps, decode

STEPS = [*map(decode, (1, 2, 16, 17, 64)), RAGGED_PREFILL, MIXED]
BUILDS = {
    "BF16": Build(),
    "W8A8": Build(quantization="w8a8"),
    "MTP": Build(speculative="mtp"),
    "2 ranks": Build(tensor_parallel_size=2),
}


def networks(model: str) -> Iterator[tuple[str, Network]]:
    for label, build in BUILDS.items():
        try:
            yield label, dry_network(resolve(model), build, routed=True)
        except ZooError as error:
            print(f"{model}, {label}: it has no such build: {error}", flush=True)


def is_sound(model: str) -> bool:
    sound = True
    for label, network in networks(model):
        started = time.perf_counter()
        checked = check_steps(network, STEPS)
        races = dict.fromkeys(
            f"{launch.step.name}: {race}" for launch, check in checked for race in check.races
        )
        workspace = max(check.workspace_bytes for _, check in checked)
        metadata = max(check.metadata_bytes for _, check in checked)
        print(
            f"{model}, {label}: {len(races)} races in {len(checked)} launches; at most "
            f"{workspace / 1e6:,.0f} MB of workspace and {metadata / 1e6:,.0f} MB of metadata; "
            f"{time.perf_counter() - started:.0f} s",
            *races,
            sep="\n  ",
            flush=True,
        )
        sound &= not races and workspace <= WORKSPACE_BYTES
    return sound


def listed_models(names: Sequence[str] = ()) -> None:
    listed = [model.name for plugin in Registry().plugins for model in plugin.family.models]
    if unsound := [model for model in names or listed if not is_sound(model)]:
        sys.exit(f"A race, or too large a workspace, in: {', '.join(unsound)}")


if __name__ == "__main__":
    listed_models(sys.argv[1:])
