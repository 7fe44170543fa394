"""A decode step on deployments that fit 64 GB cards, beside the recorded baseline.

`baseline.json` is the same measure with the kernels of commit 3ff4247, once their races were cured.
ZOO_DEPLOYMENTS, such as `0,3`, chooses rows by number.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import Phase, dry_network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.layouts import Layouts
from zoo_runner.profiling.profiling import Profile, Workload, profile_steps, sweep_of

BASELINE = Path(__file__).with_name("baseline.json")


class Deployment(NamedTuple):
    model: str
    quantization: str | None
    cards: int
    batch: int
    context: int
    stage: Phase = "decode"
    position: int = 0
    groups: int = 1  # of data parallelism, which share the cards and the batch

    def __str__(self) -> str:
        kind = "W8A8" if self.quantization else "BF16"
        return f"{self.model}, {kind}, {self.cards} x 910B, {self.batch} x {self.context:,}"

    @property
    def build(self) -> Build:
        return Build(
            quantization=self.quantization,
            tensor_parallel_size=self.cards // self.groups,
            data_parallel_size=self.groups,
        )

    @property
    def workload(self) -> Workload:
        sizes = self.stage, self.batch // self.groups, self.context
        return Workload(self.model, *sizes, "bfloat16", position=self.position)

    def profile(self) -> Profile:
        network = dry_network(resolve(self.model), self.build, routed=True)
        return profile_steps(network, [self.workload])[0]


DEPLOYMENTS = [
    Deployment("qwen3-8b", None, 1, 1, 200),
    Deployment("qwen3-14b", None, 1, 16, 3328),
    Deployment("qwen3-14b", "w8a8", 1, 16, 3328),
    Deployment("qwen3-32b", None, 4, 32, 4100),
    Deployment("qwen3-32b", "w8a8", 2, 32, 4100),
    Deployment("qwen3-30b-a3b", "w8a8", 1, 32, 4100),
    Deployment("qwen3.5-35b-a3b", None, 2, 32, 4100),
    Deployment("deepseek-v4-flash", "w8a8", 8, 32, 4100),
    Deployment("deepseek-v3.2", "w8a8", 16, 32, 4100),
]
SWEPT = [DEPLOYMENTS[1], DEPLOYMENTS[3]]
# Milliseconds a token on A3 dies, from models/qwen/README.md of hicann/cann-recipes-infer.
VENDOR = {(None, 1): 15.48, ("w8a8", 1): 10.46, (None, 2): 10.35, ("w8a8", 2): 7.90}
PREFILLS = [
    Deployment("qwen3-14b", None, 1, 1, 512, "prefill", 4096),
    Deployment("qwen3-32b", None, 4, 1, 512, "prefill", 4096),
]
# In W8A8, each on the fewest cards that `zoo info` gives for this load.
NEW_FAMILIES = [
    Deployment("gpt-oss-20b", "w8a8", 1, 32, 4100),
    Deployment("gpt-oss-120b", "w8a8", 4, 32, 4100),
    Deployment("deepseek-v3", "w8a8", 16, 32, 4100, groups=2),
    Deployment("glm-5", "w8a8", 32, 32, 4100),
    Deployment("glm-5.2", "w8a8", 32, 32, 4100),
]


def milliseconds(cycles: int) -> float:
    return cycles / CYCLES_PER_MICROSECOND / 1000


def profiled(rows: Sequence[Deployment]) -> Iterator[tuple[Deployment, Profile]]:
    """Prints each, with its launches in microseconds."""
    chosen = os.environ.get("ZOO_DEPLOYMENTS")
    for row in [rows[int(number)] for number in chosen.split(",")] if chosen else rows:
        profile = row.profile()
        step, floor = profile.step_cycles, profile.step_floor_cycles
        print(
            f"{row}: {step:,} cycles, {milliseconds(step):.1f} ms, {step / floor:.2f} x {floor:,}"
        )
        for part in profile.parts:
            waits = sum(collective.estimate_cycles for collective in part.collectives)
            print(f"  {part.count} x {part.kind}, with {milliseconds(waits):.3f} ms of collectives")
            for k in part.kernels:
                times = f"{k.microseconds:8,.0f}{1000 * milliseconds(k.floor_cycles):8,.0f}"
                counts = f"{k.stitches} stitches, {k.bodies} bodies, {len(k.races)} races"
                print(f"    {k.name:20}{times}  {k.bound}, {counts}", flush=True)
        yield row, profile


def decode() -> None:
    baseline, over_baseline, over_floor = json.loads(BASELINE.read_text())["step_cycles"], [], []
    for row, profile in profiled(DEPLOYMENTS):
        over_baseline.append(profile.step_cycles / baseline[str(row)])
        over_floor.append(profile.step_cycles / profile.step_floor_cycles)
        print(f"  {over_baseline[-1]:.2f} of the baseline")
    for name, ratios in (("baseline", over_baseline), ("floor", over_floor)):
        print(
            f"Over the {name}: geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}"
        )


def sweep() -> None:
    """A whole step over its floor, at each point of `zoo profile --sweep` that fits the cards."""
    for row in SWEPT:
        source, build = resolve(row.model), row.build
        network, room = (
            dry_network(source, build, routed=True),
            Layouts(source, build, 64).room(build),
        )
        grid = sweep_of(row.workload, None, None, network.config.context_limit)
        fitting = [point for point in grid if point.batch <= room.sequences(point.context)]
        ratios = []
        for profile in profile_steps(network, fitting):
            ratios.append(profile.step_cycles / profile.step_floor_cycles)
            point = row._replace(batch=profile.workload.batch, context=profile.workload.context)
            print(
                f"{point}: {milliseconds(profile.step_cycles):.1f} ms, {ratios[-1]:.2f} x its floor"
            )
        print(f"Geometric mean {geometric_mean(ratios):.2f}, worst {max(ratios):.2f}", flush=True)


def against_the_vendor() -> None:
    for row, profile in profiled([Deployment("qwen3-8b", *build, 1, 200) for build in VENDOR]):
        ratio = milliseconds(profile.step_cycles) / VENDOR[row.quantization, row.cards]
        print(f"  {ratio:.2f} of the vendor's time")


def prefill() -> None:
    list(profiled(PREFILLS))


def new_families() -> None:
    list(profiled(NEW_FAMILIES))
