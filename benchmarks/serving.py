"""`zoo serve smollm2-135m` on `emu`, through the openai client on loopback; and sampling."""

import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

import openai
import torch
from emulator import best_seconds

import zoo_core
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.config import flattened
from zoo_core.testing import synthetic_checkpoint
from zoo_runner.engine.model import Model
from zoo_runner.engine.sampler import Sampler
from zoo_runner.engine.sampling import Sampling
from zoo_runner.execution.source import resolve

MODEL, CLIENTS, PROMPT, NEW, PREFIX = "smollm2-135m", 16, 16, 64, 1000
BATCH, VOCABULARY = 16, 151_936
SMALL = {"vocab_size": 1024, "hidden_size": 512, "num_attention_heads": 8}
MODELS_WITH_STATE: dict[str, dict[str, Any]] = {
    "qwen3.5-4b": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "intermediate_size": 1024,
        "linear_num_key_heads": 4,
        "linear_num_value_heads": 8,
    },
    "deepseek-v4-flash": {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "n_routed_experts": 8,
        "moe_intermediate_size": 256,
        "o_groups": 2,
    },
}
SAMPLINGS: list[dict[str, Any]] = [
    {},
    {"top_p": 0.9},
    {"top_p": 0.3, "temperature": 2.0},
    {"top_p": 0.8, "top_k": 20, "temperature": 0.7, "presence_penalty": 1.5},
    {"min_p": 0.05, "repetition_penalty": 1.1},
]


def measure(client: openai.OpenAI) -> None:
    seeds = iter(range(1, 1000))

    def complete(prompt: list[int], new: int = NEW) -> None:
        settings = {"ignore_eos": True}
        client.completions.create(
            model=MODEL, prompt=prompt, max_tokens=new, temperature=0, extra_body=settings
        )

    def at_once(count: int) -> None:
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(complete, random_tokens([PROMPT] * count, 1000, next(seeds))))

    def first_token(seed: int | None) -> None:
        (prefix,) = random_tokens([PREFIX], 1000, next(seeds) if seed is None else seed)
        complete([*prefix, next(seeds)], 1)

    seconds = best_seconds({"one": partial(at_once, 1), "many": partial(at_once, CLIENTS)}, 3)
    one, many = NEW / seconds["one"], CLIENTS * NEW / seconds["many"]
    print(f"Tokens a second: {one:.1f} alone, {many:.1f} for {CLIENTS}, {many / one:.1f} times")
    waits = best_seconds({"new": partial(first_token, None), "seen": partial(first_token, 0)}, 3)
    new, seen = waits.values()
    print(f"First token: {new:.2f} s, {seen:.2f} s with the prefix cached, {new / seen:.1f} times")


def sampling() -> None:
    """The host's CPU time to sample one step, at Qwen3's vocabulary: the best of 50."""
    logits = (
        3 * torch.randn(BATCH, VOCABULARY, generator=torch.Generator().manual_seed(0))
    ).numpy()
    for seed, settings in product((None, 0), SAMPLINGS):
        sampling = Sampling(max_tokens=1, seed=seed, **{"temperature": 1.0, **settings})
        samplers = [Sampler(sampling, range(PREFIX)) for _ in logits]
        times = []
        for _ in range(50):
            started = time.process_time()
            for sampler, row in zip(samplers, logits, strict=True):
                sampler.choose(row)
            times.append(time.process_time() - started)
        print(f"Sampling with seed {seed} and {settings}: {min(times) * 1e3:.0f} ms a step")


def replay() -> None:
    """The CPU time of a decode step on emu: the median of 20, with the two ways taking turns."""
    engines = [zoo_core.load(MODEL, platform="emu", enforce_eager=e)._engine for e in (True, False)]
    for batch in (1, 5, BATCH):
        for engine in engines:
            engine.reserve(BATCH, BATCH)
            for prompt in random_tokens([PROMPT] * batch, 1000, 0):
                sampling = Sampling(max_tokens=24, ignore_eos=True)
                engine.scheduler.add(engine.request(prompt, sampling))
        steps = [[cpu_seconds(engine.step) for engine in engines] for _ in range(24)]
        eager, replayed = (median(times) * 1e3 for times in zip(*steps[4:], strict=True))
        print(f"A step of batch {batch}: {eager:.0f} ms eagerly, {replayed:.0f} ms replayed")


def cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def state_prefixes() -> None:
    """The CPU time to a first token, for one layer of each kind at reduced widths."""
    for name, changes in MODELS_WITH_STATE.items():
        with tempfile.TemporaryDirectory() as folder:
            config = flattened(resolve(name).config) | SMALL | changes
            model = zoo_core.load(synthetic_checkpoint(Path(folder), config), platform="emu")
            new, seen = [], []
            for prompt in random_tokens([PREFIX + 1] * 3, 1000, 0):
                (first, second) = (timed(model, prompt) for _ in range(2))
                if first[1] != second[1]:
                    raise SystemExit(f"{name}: the cached prefix changed the token")
                new.append(first[0])
                seen.append(second[0])
        times = f"{min(new):.2f} s, {min(seen):.2f} s with the prefix cached"
        print(f"{name}'s first token: {times}, {min(new) / min(seen):.1f} times")


def timed(model: Model, prompt: list[int]) -> tuple[float, list[int]]:
    started = time.process_time()
    (completion,) = model.generate([prompt], 1)
    return time.process_time() - started, completion.token_ids


def serving() -> None:
    command = [sys.executable, "-m", "zoo_core", "serve", MODEL, "--platform=emu", "--port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = server.stdout and re.search(r"http://\S+/v1", server.stdout.readline())
            if not found:
                raise SystemExit("the server did not start")
            measure(openai.OpenAI(base_url=found[0], api_key="none"))
        finally:
            server.terminate()
