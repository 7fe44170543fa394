"""How long the costliest requests hold up the server's event loop, and another client's stream."""

import asyncio
import json
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
from transformers import AutoTokenizer

import zoo_core
from zoo_core.testing import synthetic_checkpoint
from zoo_runner.engine.engine import Engine
from zoo_runner.serve.server import Server, bind, url_of

LIMIT_SECONDS = 1.0
CONTEXT = 32_768
# One narrow layer, so that the model's own work hides little of the server's.
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 102_400,
    "max_position_embeddings": CONTEXT,
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
ASK = [{"role": "user", "content": "Hi"}]


def requests() -> Iterator[tuple[str, dict[str, Any]]]:
    def held_to(schema: dict[str, Any], n: int = 1) -> dict[str, Any]:
        return {"prompt": "a", "n": n, "structured_outputs": {"json": schema}}

    def chat(text: str) -> dict[str, Any]:
        return {"messages": [{"role": "user", "content": text}]}

    links = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(1500)}
    yield "a chain of 1,500 $defs", held_to({"$ref": "#/$defs/d0", "$defs": links | {"d1500": {}}})
    patterns = {f"^p{n}_[a-z]+$": {"type": "null"} for n in range(1000)}
    yield "1,000 patternProperties, n 8", held_to({"patternProperties": patterns}, 8)
    optional = {f"p{n}": {"type": "integer"} for n in range(600)}
    yield "600 optional properties, n 255", held_to({"properties": optional, "type": "object"}, 255)
    yield "750,000 numbers as messages", {"messages": [1] * 750_000}
    yield "10,000 messages", {"messages": ASK * 10_000}
    yield "120,000 unknown fields", {str(n): 1 for n in range(120_000)}
    yield "1.5 MB of text", chat("a b " * 375_000)
    yield '1.5 MB of "<"', chat("<" * 1_500_000)
    yield "1.5 MB of half tokens", chat("<|unused_99" * 136_000)
    yield "30,000 control tokens", chat("<|im_end|>" * 30_000)
    wide = {"type": "function", "function": {"name": "f", "parameters": {"enum": ["<"] * 240_000}}}
    yield "a tool of 240,000 values", {"messages": ASK, "tools": [wide]}
    yield "750,000 ids as 255 prompts", {"prompt": [[1] * 2940] * 255}
    biases = dict.fromkeys(range(100_000), 1)
    yield "100,000 biases, n 255", {"prompt": "a", "logit_bias": biases, "n": 255}
    stops = [" a" * 127 + str(n) for n in range(16)]
    yield "16 long stops, n 255", {"prompt": "a", "stop": stops, "n": 255, "logprobs": 20}
    flat = {"temperature": 100, "top_p": 1e-4, "seed": 0, "repetition_penalty": 2, "logprobs": 20}
    yield "the slowest sampling, n 255", {"prompt": "a", "n": 255, **flat}
    echo = {"prompt": [1] * 190, "echo": True, "logprobs": 20, "n": 255, "max_tokens": 0}
    yield "a million echoed logprobs", echo


class LongestGap:
    """Between two ticks, in the CPU time of the whole process, so that the GIL's holder counts."""

    def __init__(self) -> None:
        self._last, self.longest = time.process_time(), 0.0

    def tick(self) -> None:
        now = time.process_time()
        self._last, self.longest = now, max(self.longest, now - self._last)

    def take(self) -> float:
        longest, self.longest = self.longest, 0.0
        return longest


def load(folder: Path) -> Engine:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(
        [f"<|unused_{n}|>" for n in range(1000)], special_tokens=True
    )  # DeepSeek's
    tokenizer.save_pretrained(synthetic_checkpoint(folder, CONFIG))
    return zoo_core.load(folder, platform="emu", dtype="float32")._engine


def isolation() -> None:
    with tempfile.TemporaryDirectory() as folder:
        engine = load(Path(folder))
    server = Server(engine, ["m"], api_key=None, cache_tokens=CONTEXT, most_requests=256)
    server.compile_every_variant()
    loop, steps, step = LongestGap(), LongestGap(), engine.step
    engine.step = lambda: (step(), steps.tick())[0]  # type: ignore[method-assign, func-returns-value]
    listener = bind("127.0.0.1", 0)
    listener.listen()

    async def serve() -> None:
        serving = asyncio.create_task(server._http.serve([listener]))
        while not serving.done():
            await asyncio.sleep(0.005)
            loop.tick()

    server.worker.start()
    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    headers = {"Content-Type": "application/json"}
    client = httpx2.Client(base_url=f"{url_of(listener)}/v1", headers=headers, trust_env=False)
    threading.Thread(target=stream_for_ever, args=[client], daemon=True).start()
    worst = 0.0
    for name, body in requests():
        route = "/chat/completions" if "messages" in body else "/completions"
        data = json.dumps({"max_tokens": 2} | body, separators=(",", ":")).encode()
        time.sleep(1)
        loop.take(), steps.take()
        status = client.post(route, content=data, timeout=None).status_code
        time.sleep(0.5)
        on_loop, between_steps = loop.take(), steps.take()
        worst = max(worst, on_loop, between_steps)
        print(
            f"{name}: {status}, event loop {on_loop:.2f} s, step {between_steps:.2f} s", flush=True
        )
    server.drain()
    thread.join()
    server.worker.stop()
    if worst > LIMIT_SECONDS:
        raise SystemExit(f"a request held up the others for {worst:.2f} s of CPU time")


def stream_for_ever(client: httpx2.Client) -> None:
    body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with suppress(httpx2.TransportError):
        while True:
            client.post("/completions", json=body, timeout=None)
