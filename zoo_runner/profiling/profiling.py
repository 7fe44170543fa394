"""`zoo profile`: every launch of a model's step, layer by layer."""

from collections.abc import Sequence
from dataclasses import asdict, astuple, dataclass, replace
from pathlib import Path
from typing import Any

from zoo_ascend.platforms import Npu
from zoo_ascend.timing.collectives import (
    all_reduce_cycles,
    all_to_all_cycles,
    collective_floor_cycles,
)
from zoo_ascend.timing.stitches import HOST_MICROSECONDS_PER_LAUNCH
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_runner.execution.dry_run import DryRun, DryStep, Phase
from zoo_runner.execution.fusion import Launch, parts_of
from zoo_runner.execution.network import Network
from zoo_runner.execution.recorder import ALL_TO_ALL, Collective
from zoo_runner.profiling.kernels import KernelProfile, profile_calls
from zoo_runner.profiling.outputs import prepare_folder
from zoo_runner.profiling.traces import write_traces

FORMAT_VERSION = 3  # each earlier version has fewer of the same fields, in another measure
ENDS = "ends"
SWEEPS: dict[Phase, tuple[tuple[int, ...], tuple[int, ...]]] = {  # batches, and contexts
    "decode": ((1, 8, 16, 32, 64), (200, 1000, 2100, 4100, 8200)),
    "prefill": ((1,), (128, 512, 2048)),
}


@dataclass(frozen=True)
class CollectiveProfile:
    op: str
    bytes: int
    ranks: int
    estimate_cycles: int
    floor_cycles: int

    @classmethod
    def of(cls, collective: Collective) -> "CollectiveProfile":
        op, size, ranks, stride = astuple(collective)
        if op == ALL_TO_ALL:
            cycles = all_to_all_cycles(size, ranks, stride)
        else:
            cycles = all_reduce_cycles(size, ranks)
        return cls(op, size, ranks, cycles, collective_floor_cycles(size, ranks, stride))

    @property
    def name(self) -> str:
        return self.op if self.op == ALL_TO_ALL else f"all-reduce ({self.op})"


@dataclass(frozen=True)
class LayerProfile:
    kind: str
    count: int
    kernels: list[KernelProfile]  # one for each launch
    collectives: list[CollectiveProfile]

    @property
    def items(self) -> list[KernelProfile | CollectiveProfile]:
        return [*self.kernels, *self.collectives]

    @property
    def estimate_cycles(self) -> int:
        return sum(item.estimate_cycles for item in self.items)

    @property
    def floor_cycles(self) -> int:
        return sum(item.floor_cycles for item in self.items)

    @property
    def over_floor(self) -> float:
        return self.estimate_cycles / max(self.floor_cycles, 1)

    def to_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "count": self.count,
            "estimate_cycles": self.estimate_cycles,
            "floor_cycles": self.floor_cycles,
            "kernels": [kernel.to_json() for kernel in self.kernels],
            "collectives": [asdict(collective) for collective in self.collectives],
        }


Untimed = list[tuple[LayerProfile, list[Launch]]]
"""A step's kinds of layer and then its ends, each with its launches."""


@dataclass(frozen=True)
class Workload:
    model: str
    stage: Phase
    batch: int
    context: int
    dtype: str
    quantization: str | None = None
    tensor_parallel_size: int = 1
    kernel: str | None = None  # if given, only this kernel's launches count
    overrides: tuple[str, ...] = ()
    by_op: bool = False  # each op is a launch of its own, and no stage is fused
    data_parallel_size: int = 1  # each group has `batch` sequences
    position: int = 0  # in prefill, the tokens before `context` that are already in the cache


@dataclass(frozen=True)
class Profile:
    workload: Workload
    layers: list[LayerProfile]
    ends: LayerProfile

    @property
    def parts(self) -> list[LayerProfile]:
        return [part for part in (*self.layers, self.ends) if part.kernels]

    @property
    def step_cycles(self) -> int:
        return sum(part.count * part.estimate_cycles for part in self.parts)

    @property
    def step_floor_cycles(self) -> int:
        return sum(part.count * part.floor_cycles for part in self.parts)

    @property
    def step_launches(self) -> int:
        return sum(part.count * len(part.kernels) for part in self.parts)

    @property
    def host_microseconds(self) -> list[int]:
        """The least and the most that the host takes to make a step's launches one by one."""
        return [self.step_launches * each for each in HOST_MICROSECONDS_PER_LAUNCH]

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            **vars(self.workload),
            "simulated": True,
            "step_cycles": self.step_cycles,
            "step_floor_cycles": self.step_floor_cycles,
            "step_launches": self.step_launches,
            "host_microseconds": self.host_microseconds,
            "layers": [layer.to_json() for layer in self.layers],
            "ends": self.ends.to_json(),
        }


def sweep_of(
    workload: Workload, batch: int | None, context: int | None, limit: int
) -> list[Workload]:
    """The grid of the workload's stage, as far as the model's context goes. A given size stays."""
    batches, contexts = SWEEPS[workload.stage]
    reachable = sorted({min(size, limit) for size in contexts})
    return [
        replace(workload, batch=sequences, context=tokens)
        for sequences in ([batch] if batch else batches)
        for tokens in ([context] if context else reachable)
    ]


def over_floor_by_kind(profiles: Sequence[Profile]) -> dict[str, dict[tuple[int, int], float]]:
    """For each kind of layer, its time over its floor at each (batch, context) of a sweep."""
    kinds: dict[str, dict[tuple[int, int], float]] = {}
    for profile in profiles:
        for part in profile.layers or profile.parts:
            point = profile.workload.batch, profile.workload.context
            kinds.setdefault(part.kind, {})[point] = part.over_floor
    return kinds


def profile_steps(
    network: Network,
    workloads: Sequence[Workload],
    *,
    second_opinion: bool = False,
    trace_to: Path | None = None,
    card: Npu | None = None,
) -> list[Profile]:
    """`network` is a dry one. With a `card`, each launch is also timed on it."""
    if trace_to:
        prepare_folder(trace_to)
    steps = [_parts(network, workload) for workload in workloads]
    timed = profile_parts(steps, second_opinion=second_opinion, trace_to=trace_to, card=card)
    return [
        Profile(workload, [layer for layer in layers if layer.kernels], ends)
        for workload, (*layers, ends) in zip(workloads, timed, strict=True)
    ]


def profile_parts(
    steps: Sequence[Untimed],
    *,
    second_opinion: bool = False,
    trace_to: Path | None = None,
    card: Npu | None = None,
) -> list[list[LayerProfile]]:
    """Steps that are timed together share their compiles."""
    launches = [launch for step in steps for _, part in step for launch in part]
    kernels = profile_calls(launches, second_opinion=second_opinion)
    if trace_to:
        write_traces(kernels, trace_to)
    if card:
        kernels = [
            replace(kernel, measured_microseconds=card.microseconds(call))
            for kernel, (_, call) in zip(kernels, launches, strict=True)
        ]
    remaining = iter(kernels)
    return [
        [replace(layer, kernels=[next(remaining) for _ in part]) for layer, part in step]
        for step in steps
    ]


def untimed_parts(network: Network, step: DryRun, predicting: int) -> Untimed:
    """The head runs on `predicting` rows. With drafting, so does the MTP layer's."""

    def untimed(kind: str, count: int) -> LayerProfile:
        return LayerProfile(kind, count, [], [*map(CollectiveProfile.of, step.take_collectives())])

    ends = [*step.embedding, *step.head(predicting)]
    if network.spec.drafting:
        ends += [*step.draft_input(), *step.head(predicting)]
    parts = [(untimed(ENDS, 1), ends)]
    for kind, numbers in network.layers_by_kind().items():
        launches = step.layer(numbers[0])
        parts.insert(-1, (untimed(kind, len(numbers)), launches))
    return parts


def _parts(network: Network, workload: Workload) -> Untimed:
    progress.status(f"Finding the launches at batch {workload.batch}, context {workload.context:,}")
    fused = not workload.by_op and workload.kernel not in network.launch.kernels
    sizes = workload.batch, workload.position + workload.context
    joined = workload.kernel is None or "+" in workload.kernel  # a stage can be named alone
    step = DryStep(
        network, workload.stage, *sizes, position=workload.position, fused=fused, joined=joined
    )
    parts = untimed_parts(network, step, workload.batch)
    if workload.kernel is None:
        return parts
    every = [launch for _, launches in parts for launch in launches]
    if all(name != workload.kernel for name, _ in every):
        names = dict.fromkeys(name for one in every for name, _ in (one, *parts_of(*one)))
        raise ZooError(
            f"a {workload.stage} step of {workload.model} launches no kernel named "
            f"{workload.kernel!r}. It launches {', '.join(names)}"
        )
    return [
        (replace(layer, collectives=[]), [one for one in launches if one[0] == workload.kernel])
        for layer, launches in parts
    ]
