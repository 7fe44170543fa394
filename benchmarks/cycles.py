"""Simulated times of whole layers, and of Qwen3-14B's decode layer over the grid."""

from zoo_core.ascend.chip import CYCLES_PER_MICROSECOND
from zoo_core.cli.profile_tables import show_sweep
from zoo_core.profiling.launches import Phase, dry_network
from zoo_core.profiling.profiling import Profile, Workload, profile_steps, sweep_of
from zoo_core.runtime.build import Build
from zoo_core.runtime.source import resolve

STEPS: list[tuple[str, str | None, Phase, int, int]] = [
    ("qwen3-14b", None, "decode", 16, 3328),
    ("qwen3-14b", "w8a8", "decode", 16, 3328),
    ("qwen3-14b", None, "prefill", 1, 512),
]


def microseconds(cycles: int) -> str:
    return f"{cycles / CYCLES_PER_MICROSECOND:8,.0f}"


def show(profile: Profile) -> None:
    print(profile.workload)
    for layer in profile.layers:
        times = microseconds(layer.estimate_cycles) + microseconds(layer.floor_cycles)
        print(f"  {layer.kind:32}{times}  {layer.over_floor:.2f}x, {len(layer.kernels)} launches")
        for k in layer.kernels:
            times = microseconds(k.estimate_cycles) + microseconds(k.floor_cycles)
            print(f"    {k.name:30}{times}  {k.bound}, {k.tasks} tasks, {k.edges} edges")
    step = microseconds(profile.step_cycles).strip()
    print(f"  a whole step: {step}, in {profile.step_launches} launches", flush=True)


def cycles() -> None:
    print("Simulated microseconds: the estimate, then the floor.")
    for model, quantization, stage, batch, context in STEPS:
        network = dry_network(resolve(model), Build(quantization=quantization), routed=True)
        workload = Workload(model, stage, batch, context, "bfloat16", quantization)
        show(*profile_steps(network, [workload]))


def sweep() -> None:
    network = dry_network(resolve("qwen3-14b"), Build(), routed=True)
    workload = Workload("qwen3-14b", "decode", 1, 1, "bfloat16")
    show_sweep(profile_steps(network, sweep_of(workload, None, None, network.config.context_limit)))
