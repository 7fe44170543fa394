"""Validations of the listed models: their time, memory and coverage, and the mutants they catch."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from zoo_core.discovery.registry import Registry
from zoo_core.host.cache import scratch_dir
from zoo_core.testing import synthetic_checkpoint
from zoo_runner.execution.build import Build
from zoo_runner.execution.source import resolve
from zoo_runner.validation.mutation.campaign import run_campaign

FAMILIES = ["qwen3-14b", "smollm2-135m", "qwen3.5-4b", "deepseek-v3.2", "deepseek-v4-flash"]
FAMILIES += ["deepseek-v3", "glm-5.2", "gpt-oss-20b"]


def measure(cache: Path, model: str, *options: str) -> None:
    command = [sys.executable, "-m", "zoo_core", "run", model, "--validate", "--json", *options]
    started = time.perf_counter()
    with (cache / "report.json").open("w") as report:
        env = {**os.environ, "ZOO_CACHE_DIR": str(cache)}
        _, _, usage = os.wait4(subprocess.Popen(command, env=env, stdout=report).pid, 0)
    seconds, found = time.perf_counter() - started, json.loads((cache / "report.json").read_bytes())
    coverage = found["coverage"]
    print(
        f"{model}: {found['verdict']}, {seconds:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.1f} GB at "
        f"the peak, coverage {coverage['covered']} of {coverage['total']}"
    )


def named_models() -> None:
    """Each from an empty cache, and then again. Kernels are traced afresh both times."""
    for _, model in Registry().models():
        with scratch_dir() as cache:
            measure(cache, model.name)
            measure(cache, model.name)


def mutants() -> None:
    for name in FAMILIES:
        outcome = run_campaign(resolve(name), Build(), count=200, seed=0)
        print(f"{name}: caught {outcome.caught} of {outcome.tried}")
        for survivor in outcome.survivors:
            print(f"  {survivor.kernel}, {survivor.source}: {survivor.change}")


def large_checkpoints() -> None:
    """All 40 layers of one model (30 GB on disk), and a layer of 256 experts (15 GB)."""
    one_moe_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    for name, changes in (("qwen3-14b", {}), ("deepseek-v3.2", one_moe_layer)):
        with scratch_dir() as folder, scratch_dir() as cache:
            synthetic_checkpoint(folder, {**resolve(name).config, **changes})
            measure(cache, name, "--weights", str(folder), "--prompt-len", "130")
