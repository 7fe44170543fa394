"""`zoo profile`: simulated cycles beside the floor. docs/performance.md defines both."""

import math
from dataclasses import dataclass

from zoo_core import progress
from zoo_core.analysis.floor import least_work
from zoo_core.analysis.launches import DryStep, Launch, Phase, dry_network
from zoo_core.graph.call import Call
from zoo_core.graph.recording import trace
from zoo_core.platforms.cost import simulate
from zoo_core.source import Source

BYTES_PER_CYCLE = 768
MULTIPLY_ADDS_PER_CYCLE = 98_304
CYCLES_PER_MICROSECOND = 1800


@dataclass(frozen=True)
class KernelProfile:
    name: str
    model_cycles: int
    bytes: int
    estimate_cycles: int
    floor_cycles: int


@dataclass(frozen=True)
class LayerProfile:
    kind: str
    count: int
    estimate_cycles: int
    floor_cycles: int
    kernels: list[KernelProfile]


@dataclass(frozen=True)
class Profile:
    model: str
    stage: str
    batch: int
    context: int
    dtype: str
    layers: list[LayerProfile]
    simulated: bool = True


def profile_model(
    source: Source, dtype: str, stage: Phase, batch: int | None, context: int | None
) -> Profile:
    network = dry_network(source, dtype, routed=True)
    usual_batch, usual_context = (16, 2048) if stage == "decode" else (1, 512)
    batch = batch or usual_batch
    context = context or min(usual_context, network.config.context_limit)
    step = DryStep(network, stage, batch, context)
    known: dict[object, KernelProfile] = {}

    def profiled(launch: Launch) -> KernelProfile:
        name, call = launch
        key = (name, call.specialisation, tuple(tensor.shape for tensor in call.tensors))
        if key not in known:
            progress.status(f"Simulating {name}")
            known[key] = profile_kernel(name, call)
        return known[key]

    layers = []
    for kind, numbers in network.layers_by_kind().items():
        kernels = [profiled(launch) for launch in step.layer(numbers[0])]
        estimate = sum(kernel.estimate_cycles for kernel in kernels)
        floor = sum(kernel.floor_cycles for kernel in kernels)
        layers.append(LayerProfile(kind, len(numbers), estimate, floor, kernels))
    return Profile(source.name, stage, batch, context, dtype, layers)


def profile_kernel(name: str, call: Call) -> KernelProfile:
    cost, work = simulate(call), least_work(trace(call), call.tensors)
    estimate = max(cost.cycles, cost.bytes / BYTES_PER_CYCLE)
    floor = max(work.bytes / BYTES_PER_CYCLE, work.multiply_adds / MULTIPLY_ADDS_PER_CYCLE)
    return KernelProfile(name, cost.cycles, cost.bytes, math.ceil(estimate), math.ceil(floor))
