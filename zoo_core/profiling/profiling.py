"""`zoo profile`: simulated cycles beside the floor. docs/performance.md defines both."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from zoo_core.ascend.cost import Task, simulate
from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.graph.recording import trace
from zoo_core.ascend.platforms import Npu
from zoo_core.host import progress
from zoo_core.profiling.floor import least_work
from zoo_core.profiling.launches import DryStep, Launch, Phase
from zoo_core.profiling.outputs import file_name, prepare_folder
from zoo_core.runtime.network import Network

FORMAT_VERSION = 1
BYTES_PER_CYCLE = 768
MULTIPLY_ADDS_PER_CYCLE = 98_304
CYCLES_PER_MICROSECOND = 1800
CUBE_CORES, VECTOR_CORES = 24, 48
_CYCLES_PER_EDGE = 390


@dataclass(frozen=True, kw_only=True)
class KernelProfile:
    name: str
    model_cycles: int
    bytes: int
    estimate_cycles: int
    floor_cycles: int
    bound: str
    cube_utilisation: float
    vector_utilisation: float
    tasks: int
    edges: int
    measured_microseconds: float | None = None
    swimlane: list[Task] = field(repr=False)


@dataclass(frozen=True)
class LayerProfile:
    kind: str
    count: int
    kernels: list[KernelProfile]

    @property
    def estimate_cycles(self) -> int:
        return sum(kernel.estimate_cycles for kernel in self.kernels)

    @property
    def floor_cycles(self) -> int:
        return sum(kernel.floor_cycles for kernel in self.kernels)

    def to_json(self) -> dict[str, Any]:
        kernels = [{k: v for k, v in vars(one).items() if k != "swimlane"} for one in self.kernels]
        totals = {"estimate_cycles": self.estimate_cycles, "floor_cycles": self.floor_cycles}
        return {"kind": self.kind, "count": self.count, **totals, "kernels": kernels}


@dataclass(frozen=True)
class Workload:
    model: str
    stage: Phase
    batch: int
    context: int
    dtype: str
    quantization: str | None = None


@dataclass(frozen=True)
class Profile:
    workload: Workload
    layers: list[LayerProfile]
    ends: LayerProfile

    @property
    def step_cycles(self) -> int:
        return sum(part.count * part.estimate_cycles for part in (*self.layers, self.ends))

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            **vars(self.workload),
            "simulated": True,
            "step_cycles": self.step_cycles,
            "layers": [layer.to_json() for layer in self.layers],
            "ends": self.ends.to_json(),
        }


def profile_step(
    network: Network, workload: Workload, trace_to: Path | None = None, card: Npu | None = None
) -> Profile:
    """`network` is a dry one. With a `card`, each launch is also timed on it."""
    step = DryStep(network, workload.stage, workload.batch, workload.context)
    if trace_to:
        prepare_folder(trace_to)
    known: dict[object, KernelProfile] = {}

    def profiled(launch: Launch) -> KernelProfile:
        name, call = launch
        # Launches that differ only in where they read, not in how much, cost the same.
        shapes = tuple(tensor.shape for tensor in call.tensors)
        key = (name, call.specialisation, shapes, _steered_work(call))
        if key not in known:
            progress.status(f"Simulating {name}")
            stem = trace_to.absolute() / file_name(len(known) + 1, name) if trace_to else None
            measured = card.microseconds(call) if card else None
            known[key] = replace(profile_kernel(name, call, stem), measured_microseconds=measured)
        return known[key]

    layers = [
        LayerProfile(kind, len(numbers), [profiled(launch) for launch in step.layer(numbers[0])])
        for kind, numbers in network.layers_by_kind().items()
    ]
    ends = [profiled(launch) for launch in (*step.embedding, *step.head(workload.batch))]
    return Profile(workload, layers, LayerProfile("ends", 1, ends))


def _steered_work(call: Call) -> int | None:
    steered = any(tensor.dtype == torch.int32 for tensor in call.tensors)
    return least_work(trace(call), call.tensors).streamed if steered else None


def profile_kernel(name: str, call: Call, trace_stem: Path | None = None) -> KernelProfile:
    cost, work = simulate(call, trace_stem), least_work(trace(call), call.tensors)
    memory_cycles = cost.bytes / BYTES_PER_CYCLE
    floor = max(work.bytes / BYTES_PER_CYCLE, work.multiply_adds / MULTIPLY_ADDS_PER_CYCLE)

    def busy(on_cube: bool, cores: int) -> float:
        spent = sum(task.end - task.start for task in cost.swimlane if task.on_cube == on_cube)
        return spent / cores / max(cost.cycles, 1)

    shares = {
        "cube": busy(True, CUBE_CORES),
        "vector": busy(False, VECTOR_CORES),
        "edges": cost.edges * _CYCLES_PER_EDGE / max(cost.cycles, 1),
        "latency": 0.25,  # if nothing takes this share, few tasks wait on each other
    }
    return KernelProfile(
        name=name,
        model_cycles=cost.cycles,
        bytes=cost.bytes,
        estimate_cycles=math.ceil(max(cost.cycles, memory_cycles)),
        floor_cycles=math.ceil(floor),
        bound="memory" if memory_cycles >= cost.cycles else max(shares, key=shares.__getitem__),
        cube_utilisation=round(shares["cube"], 4),
        vector_utilisation=round(shares["vector"], 4),
        tasks=len(cost.swimlane),
        edges=cost.edges,
        swimlane=cost.swimlane,
    )
