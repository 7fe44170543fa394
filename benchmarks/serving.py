"""`zoo serve smollm2-135m` on `emu`, through the openai client on loopback; and sampling."""

import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import openai
import torch
from emulator import best_seconds

from zoo_core.plugin.step import random_tokens
from zoo_core.runtime.engine.sampler import Sampler
from zoo_core.runtime.engine.sampling import Sampling

MODEL, CLIENTS, PROMPT, NEW, PREFIX = "smollm2-135m", 16, 16, 64, 1000
BATCH, VOCABULARY = 16, 151_936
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
    for settings in SAMPLINGS:
        sampling = Sampling(max_tokens=1, **{"temperature": 1.0, **settings})
        samplers = [Sampler(sampling, range(PREFIX)) for _ in logits]
        times = []
        for _ in range(50):
            started = time.process_time()
            for sampler, row in zip(samplers, logits, strict=True):
                sampler.choose(row)
            times.append(time.process_time() - started)
        print(f"Sampling with {settings}: {min(times) * 1e3:.0f} ms a step")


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
