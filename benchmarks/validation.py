"""Wall time and peak memory of validations, each from an empty cache."""

import os
import subprocess
import sys
import time

from zoo_core.host.cache import scratch_dir
from zoo_core.runtime.source import resolve
from zoo_core.testing import synthetic_checkpoint

MODELS = ["qwen3-14b", "qwen3-32b", "qwen3.5-4b"]
MODELS += ["deepseek-v3.2", "deepseek-v4-flash", "deepseek-v4-pro"]


def measure(*arguments: str) -> None:
    with scratch_dir() as cache:
        started = time.perf_counter()
        command = [sys.executable, "-m", "zoo_core", *arguments]
        env = {**os.environ, "ZOO_CACHE_DIR": str(cache)}
        process = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    print(
        f"zoo {' '.join(arguments[:2])}: exit status {os.waitstatus_to_exitcode(status)}, "
        f"{seconds:.0f} s, peak resident memory {usage.ru_maxrss * 1024 / 1e9:.1f} GB"
    )


def named_models() -> None:
    for name in MODELS:
        measure("run", name, "--validate")


def large_checkpoints() -> None:
    """All 40 layers of one model (30 GB on disk), and a layer of 256 experts (15 GB)."""
    one_moe_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    for name, changes in (("qwen3-14b", {}), ("deepseek-v3.2", one_moe_layer)):
        with scratch_dir() as folder:
            synthetic_checkpoint(folder, {**resolve(name).config, **changes})
            measure("run", name, "--weights", str(folder), "--validate", "--prompt-len", "130")
