"""The emulator's speed beside transformers' in BF16, on the same processor, in one run.

Usage: python benchmarks/emulator.py
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import zoo_core
from zoo_core.build import Build
from zoo_core.cache import scratch_dir
from zoo_core.checkpoint.synthetic import write_synthetic
from zoo_core.network import Network
from zoo_core.platforms import Emu
from zoo_core.source import resolve

PROMPT = [2 + position % 1000 for position in range(512)]
SHORT_PROMPT, DECODED = PROMPT[:16], 16


def seconds(work: Callable[[], object]) -> float:
    """The better of two runs; the first also traces the kernels."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def rates(generate: Callable[[list[int], int], object]) -> tuple[float, float]:
    """Tokens a second in prefill, and in decode."""
    prefill = seconds(lambda: generate(PROMPT, 1))
    first = seconds(lambda: generate(SHORT_PROMPT, 1))
    decode = seconds(lambda: generate(SHORT_PROMPT, 1 + DECODED)) - first
    return len(PROMPT) / prefill, DECODED / decode


def compare(name: str, folder: Path) -> None:
    ours = zoo_core.load(folder, platform="emu")
    theirs: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    results = {
        "emu": rates(lambda prompt, new: ours.generate([prompt], new, ignore_eos=True)),
        "transformers": rates(
            lambda prompt, new: theirs.generate(
                torch.tensor([prompt]), max_new_tokens=new, min_new_tokens=new, do_sample=False
            )
        ),
    }
    for side, (prefill, decode) in results.items():
        print(f"{name}, {side}: prefill {prefill:.0f}, decode {decode:.1f} tokens a second")


def main() -> None:
    compare("smollm2-135m", resolve("smollm2-135m", published_weights=True).folder())
    source = resolve("qwen3-0.6b")
    with scratch_dir() as folder:
        layout = Network(source.plugin, source.config, Build(), Emu()).layout
        write_synthetic(folder, source.config, layout, seed=0)
        compare("qwen3-0.6b, synthetic", folder)


if __name__ == "__main__":
    main()
