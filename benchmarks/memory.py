"""Peak memory of validating a large checkpoint given with --weights.

Usage: python benchmarks/memory.py depth|experts [options of zoo run]
  depth    all 40 layers of Qwen3-14B (30 GB on disk)
  experts  one DeepSeek V3.2 layer with all 256 experts (15 GB on disk)
"""

import sys
from typing import Any

from measure import main as measure

from zoo_core.build import Build
from zoo_core.cache import scratch_dir
from zoo_core.checkpoint.synthetic import write_synthetic
from zoo_core.network import Network
from zoo_core.platforms import Emu
from zoo_core.source import resolve

CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "depth": ("qwen3-14b", {}),
    "experts": ("deepseek-v3.2", {"num_hidden_layers": 1, "first_k_dense_replace": 0}),
}


def main(case: str, *options: str) -> int:
    name, changes = CASES[case]
    source = resolve(name)
    network = Network(source.plugin, {**source.config, **changes}, Build(), Emu())
    with scratch_dir() as folder:
        write_synthetic(folder, network.spec.config, network.layout, 0, network.config.fp8_block)
        return measure(["run", name, "--weights", str(folder), "--validate", *options])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
