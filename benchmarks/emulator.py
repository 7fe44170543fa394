"""The emulator's speed beside transformers' in BF16, and beside PyPTO's interpreter's."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

import zoo_core
from zoo_ascend.platforms import Emu, Sim
from zoo_core.host.cache import scratch_dir
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.step import Chunk
from zoo_core.testing import synthetic_checkpoint
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve

PREFILLED, SHORT_PROMPT, DECODED = 512, 16, 32


def best_seconds(works: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, so that a slow spell of the machine falls on all alike."""
    best = dict.fromkeys(works, float("inf"))
    for _ in range(rounds):
        for name, work in works.items():
            started = time.perf_counter()
            work()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def compare(name: str, folder: Path) -> None:
    ours = zoo_core.load(folder, platform="emu")
    theirs: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    seeds = iter(range(1000))

    def generate(side: str, length: int, new: int) -> None:
        prompts = random_tokens([length], 1000, next(seeds))  # new, so that no prefix is cached
        if side == "emu":
            ours.generate(prompts, new, ignore_eos=True)
        else:
            settings = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False}
            theirs.generate(torch.tensor(prompts), **settings)

    def timed(length: int, new: int, rounds: int) -> dict[str, float]:
        sides = ("emu", "transformers")
        return best_seconds({side: partial(generate, side, length, new) for side in sides}, rounds)

    prefill, first = timed(PREFILLED, 1, 2), timed(SHORT_PROMPT, 1, 3)
    for side, seconds in timed(SHORT_PROMPT, 1 + DECODED, 4).items():
        rates = PREFILLED / prefill[side], DECODED / (seconds - first[side])
        print(f"{name}, {side}: prefill {rates[0]:.0f}, decode {rates[1]:.1f} tokens a second")


def against_transformers() -> None:
    compare("smollm2-135m", resolve("smollm2-135m", published_weights=True).folder())
    with scratch_dir() as folder:
        compare("qwen3-0.6b, synthetic", synthetic_checkpoint(folder, resolve("qwen3-0.6b").config))


def against_sim() -> None:
    """One layer's decode step for 16 sequences, with weights as a validation streams them.

    sim runs only the attention, since the MLP takes it over 24 GB. So the ratio is a lower bound.
    """
    source = resolve("qwen3-14b")
    config = {**source.config, "num_hidden_layers": 1, "vocab_size": 16}
    seconds: dict[str, float] = {}
    with scratch_dir() as folder:
        synthetic_checkpoint(folder, config)
        for platform, stages, rounds in (
            (Emu(), ("attention", "mlp"), 3),
            (Sim(), ("attention",), 1),
        ):
            network = Network(source.plugin, config, Build(), platform)
            held = network.weights(network.open(folder), 0), network.new_caches(0, 16, 16)
            step = network.step([Chunk([0], 0, [n], n) for n in range(16)])
            inputs = torch.randn(16, config["hidden_size"]), *held, step
            runs = {name: partial(network.stages(0)[name], *inputs) for name in stages}
            seconds[platform.name] = sum(best_seconds(runs, rounds).values())
    emu, sim = seconds.values()
    print(f"A qwen3-14b layer on emu: {emu:.2f} s")
    print(f"Its attention alone on sim: {sim:.1f} s, {sim / emu:.0f} times as long")
