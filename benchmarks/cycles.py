"""Simulated times of the models' layers, and how long the profiler itself takes."""

import os
import subprocess
import sys

from zoo_core.host.cache import scratch_dir
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.cli.profile_tables import show_sweep
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import Phase, dry_network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.profiling import Profile, Workload, profile_steps, sweep_of

DENSE = ["qwen3-14b", "qwen3-32b"]
OTHERS = ["deepseek-v3.2", "deepseek-v4-flash", "deepseek-v4-pro", "qwen3.5-4b"]
OTHERS += ["qwen3-30b-a3b", "qwen3-235b-a22b", "qwen3.5-35b-a3b"]
Shape = tuple[Phase, int, int]  # with a batch and a context
DECODES: list[Shape] = [("decode", 16, 2100), ("decode", 16, 8200)]
STEPS: list[tuple[str, str | None, list[Shape]]] = [
    ("qwen3-14b", None, [("decode", 16, 1000), ("decode", 16, 3328)]),
    ("qwen3-14b", "w8a8", [("decode", 16, 1000)]),
    ("qwen3-14b", None, [("prefill", 1, 512), ("prefill", 1, 2048)]),
    *((model, None, DECODES) for model in OTHERS),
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
    for model, quantization, shapes in STEPS:
        network = dry_network(resolve(model), Build(quantization=quantization), routed=True)
        workloads = [Workload(model, *shape, "bfloat16", quantization) for shape in shapes]
        for profile in profile_steps(network, workloads):
            show(profile)


def sweep() -> None:
    for model in DENSE:
        network = dry_network(resolve(model), Build(), routed=True)
        workload = Workload(model, "decode", 1, 1, "bfloat16")
        grid = sweep_of(workload, None, None, network.config.context_limit)
        show_sweep(profile_steps(network, grid))


def edit_loop() -> None:
    """An edit of Qwen3-0.6B's SwiGLU gets its verdict and its time. The first fills the cache."""
    variant = """
from zoo_core.ops import linear
from dataclasses import replace
from zoo_core.ops.tiles import jit_options
from zoo_core.ops.definition import op

@op
def swiglu(inputs, outputs, dtype):
    original = linear.swiglu(inputs, outputs, dtype).op
    return replace(original, jit_options=jit_options(cube_batch={edit}))
"""
    commands = ["run qwen3-0.6b --validate --only 0:mlp", "profile qwen3-0.6b --kernel mlp_swiglu"]
    with scratch_dir() as folder:
        for edit in (1, 2):
            (folder / "mine.py").write_text(variant.format(edit=edit))
            for command in commands:
                timed([*command.split(), "--override", f"mlp_swiglu={folder / 'mine.py'}:swiglu"])


def profile_time() -> None:
    timed(["profile", "qwen3-14b"])


def timed(arguments: list[str]) -> None:
    before, command = os.times(), [sys.executable, "-m", "zoo_core", *arguments]
    subprocess.run(command, check=True, capture_output=True)
    _, _, user, system, wall = (now - then for now, then in zip(os.times(), before, strict=True))
    print(f"zoo {' '.join(arguments[:2])}: {wall:.1f} s, {user + system:.1f} s of CPU", flush=True)
