"""`zoo serve` on a free loopback port."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

import zoo_core
from zoo_runner.engine.engine import Engine
from zoo_runner.engine.model import Model
from zoo_runner.engine.sampling import Sampling
from zoo_runner.serve.server import Server, bind, url_of

KEY = "sesame"


class Client:
    def __init__(self, url):
        self.url = url
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx2.Client(base_url=url, headers=headers, timeout=600, trust_env=False)
        self.api = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    def wait_for(self, value, name, **labels):
        deadline = time.monotonic() + 120
        while (seen := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} is {seen}, not {value}"
            time.sleep(0.02)


@contextmanager
def in_a_thread(engine, cache_tokens=1024, most_requests=4, defaults=None, send_bytes=None):
    limits = {"cache_tokens": cache_tokens, "most_requests": most_requests, "defaults": defaults}
    server, listener = Server(engine, ["tiny"], api_key=KEY, **limits), bind("127.0.0.1", 0)
    if send_bytes:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, send_bytes)
    listener.listen()
    client, thread = Client(url_of(listener)), threading.Thread(target=server.run, args=[listener])
    thread.start()
    try:
        yield client
    finally:
        server.drain()
        thread.join(60)
        assert not thread.is_alive(), "the server did not stop"


@contextmanager
def in_a_process(*arguments):
    command = [sys.executable, "-m", "zoo_core", "serve", *map(str, arguments), "--port", "0"]
    env = {**os.environ, "ZOO_API_KEY": KEY, "OMP_NUM_THREADS": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        try:
            found = re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())
            assert found, process.communicate()[1]
            yield process, Client(found[0])
        finally:
            process.kill()


def raw_request(route="completions", **body):
    data = json.dumps(body)
    headers = [f"Authorization: Bearer {KEY}", f"Content-Length: {len(data)}"]
    headers += ["Host: zoo", "Content-Type: application/json"]
    return "\r\n".join([f"POST /v1/{route} HTTP/1.1", *headers, "", data]).encode()


def finish(engine, prompts, max_tokens, **settings):
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True, **settings)
    requests = [engine.request(prompt, sampling) for prompt in prompts]
    for request in requests:
        engine.scheduler.add(request)
    while engine.scheduler.busy:
        engine.step()
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
    return requests


_networks = {}


def load_tiny(folder, platform):
    """A checkpoint of TINY_QWEN3's sizes, in FP32. All share one set of traced kernels."""
    if platform not in _networks:
        _networks[platform] = zoo_core.load(folder, None, platform, "float32")._engine.network
    return Model(Engine(_networks[platform], folder))
