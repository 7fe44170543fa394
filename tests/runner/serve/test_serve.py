import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx2
import openai
import pytest
from support.chats import CLOCK
from support.checkpoints import save_byte_tokenizer, save_checkpoint
from support.serving import KEY, in_a_process, in_a_thread, load_tiny, raw_request
from support.variants import save_variant

import zoo_core
from zoo_runner.serve import connection

HELLO = [{"role": "user", "content": "héllo"}]
QUESTIONS = [f"What is {n} plus {n + 7}?" for n in range(8)]
ENDLESS = {"model": "tiny", "prompt": "a", "max_tokens": 900, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("checkpoint"), eos_token_id=300)
    save_byte_tokenizer(folder, "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    return folder


@pytest.fixture
def held(engine, server, monkeypatch):
    """After the first step, no other runs until this is set."""
    released, step, steps = threading.Event(), engine.step, iter([True])
    monkeypatch.setattr(
        engine, "step", lambda: step() if next(steps, False) or released.wait(0.01) else []
    )
    yield released
    released.set()
    server.wait_for(0, "zoo_cache_pages_used")


def test_completions_equal_generate(server, model):
    prompts = ["one", "twö"]
    answer = server.api.completions.create(model="tiny", prompt=prompts, temperature=0, logprobs=2)
    expected = model.generate(prompts, logprobs=2)
    assert [(c.text, c.finish_reason) for c in answer.choices] == [
        (c.text, "length") for c in expected
    ]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (7, 32)
    wanted = [entry.logprob for entry in expected[1].logprobs]
    assert answer.choices[1].logprobs.token_logprobs == pytest.approx(wanted, abs=1e-4)
    assert [m.id for m in server.api.models.list()] == ["tiny"]


def test_a_stream_splits_no_character_and_equals_the_whole(server):
    call = {"model": "tiny", "messages": HELLO, "max_tokens": 80, "seed": -3, "logprobs": True}
    whole = server.api.chat.completions.create(**call, top_logprobs=3)
    usage = {"include_usage": True}
    *chunks, last = server.api.chat.completions.create(**call, stream=True, stream_options=usage)
    (choice,) = whole.choices
    assert any(127 < ord(char) != 0xFFFD for char in choice.message.content)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [chunk.choices[0].delta.role for chunk in chunks[:2]] == ["assistant", None]
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("length", whole.usage)
    spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelt.decode(errors="replace") == choice.message.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}


def test_an_answer_can_be_sent_back_as_a_turn(server):
    call = {"model": "tiny", "max_completion_tokens": 2, "n": 1, "presence_penalty": 0.0}
    said = server.api.chat.completions.create(messages=HELLO, **call).choices[0].message
    parts = {"role": "user", "content": [{"type": "text", "text": "more"}]}
    again = server.api.chat.completions.create(messages=[*HELLO, said.model_dump(), parts], **call)
    assert again.usage.prompt_tokens == len(
        f"<user>héllo<assistant>{said.content}<user>more".encode()
    )


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
OWN_TEMPLATE = {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
BAD_SCHEMA = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/nowhere"}}}
}


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("completions", {"prompt": "a" * 1025}, 400, "1025 tokens, past the model's context limit"),
        ("completions", {"prompt": "a" * 1024}, 400, "fill the whole context"),
        ("completions", {"prompt": "a" * 2**21}, 413, "over the limit of 1,064,960 bytes"),
        ("completions", {"prompt": []}, 400, "the prompt is empty"),
        ("completions", {"prompt": [[999]]}, 400, "token id must be from 0 to 319"),
        ("completions", {"prompt": ["a"] * 2, "n": 3}, 400, "6 choices are more than --max-req"),
        ("completions", {"prompt": "a", "best_of": 2}, 400, "other than equal to n"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "not supported, other than as ''"),
        ("completions", {"prompt": "a", "top_p": 2}, 400, "top_p must be from 0 to 1"),
        ("completions", {"prompt": "a", "logit_bias": {"x": 1}}, 400, "logit_bias.x"),
        ("completions", {"prompt": "a", "stop_token_ids": [320]}, 400, "from 0 to 319"),
        ("completions", {"prompt": "a", "best": 1}, 400, "best is not supported"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "stop": ["a"] * 17}, 400, "stop"),
        ("completions", {"prompt": "\ud800"}, 400, "JSON"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "runs 'tiny', not 'other'"),
        ("completions", [], 400, "the body"),
        ("chat/completions", {"messages": IMAGE}, 400, "text only"),
        ("chat/completions", {"messages": HELLO, "tools": [{}]}, 400, "a tool must be"),
        ("chat/completions", {"messages": HELLO, "tool_choice": "required"}, 400, "no tools"),
        ("chat/completions", {"messages": HELLO, "tool_choice": CLOCK}, 400, "not one of the"),
        ("chat/completions", {"messages": HELLO, **OWN_TEMPLATE}, 400, "cannot set chat_template"),
        ("chat/completions", {"messages": HELLO, **BAD_SCHEMA}, 400, "the schema cannot be used"),
        ("chat/completions", {"messages": HELLO, "top_logprobs": 1}, 400, "needs logprobs"),
        ("embeddings", {}, 404, "Not Found"),
    ],
)
def test_bad_requests(server, route, body, status, message):
    headers = {"Content-Type": "application/json"}
    response = server.http.post(f"/v1/{route}", content=json.dumps(body), headers=headers)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}


def test_a_body_of_unknown_length_or_type(server):
    endless, headers = iter([b" " * 2**19] * 3), {"Content-Type": "application/json"}
    assert server.http.post("/v1/completions", content=endless, headers=headers).status_code == 413
    assert server.http.post("/v1/completions", data={"prompt": "a"}).status_code == 415


@pytest.mark.parametrize("header", ["", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é".encode()])
def test_the_key_guards_all_but_health(server, header):
    calls = [("GET", "/v1/models"), ("GET", "/metrics"), ("POST", "/v1/completions")]
    statuses = [
        server.http.request(*call, headers={"Authorization": header}).status_code
        for call in [*calls, ("POST", "/v1/chat/completions"), ("GET", "/health")]
    ]
    assert statuses == [401, 401, 401, 401, 200]


def test_a_full_queue_refuses_and_clients_that_leave_free_their_pages(server, held):
    cancelled = server.metric("zoo_requests_total", outcome="cancelled")
    streams = [server.api.completions.create(**ENDLESS, stream=True) for _ in range(3)]
    with pytest.raises(openai.APITimeoutError):
        server.api.completions.create(**ENDLESS, timeout=0.5)
    server.wait_for(cancelled + 1, "zoo_requests_total", outcome="cancelled")
    streams.append(server.api.completions.create(**ENDLESS, stream=True))
    with pytest.raises(openai.RateLimitError, match="the queue is full"):
        server.api.completions.create(**ENDLESS)
    assert server.metric("zoo_cache_pages_used") > 0
    for stream in streams:
        stream.close()
    server.wait_for(cancelled + 5, "zoo_requests_total", outcome="cancelled")
    assert server.metric("zoo_cache_pages_used") == 0


def test_a_failed_step_answers_its_requests_and_the_server_stays_up(server, engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(engine.executor, "run", lambda _: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="the step failed: division by zero"):
            server.api.completions.create(**ENDLESS)
        with pytest.raises(openai.APIError, match="the step failed"):
            list(server.api.completions.create(**ENDLESS, stream=True))
    assert server.metric("zoo_cache_pages_used") == 0
    assert server.api.completions.create(model="tiny", prompt="a").usage.completion_tokens == 16


@contextmanager
def raw_client(server):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        client.settimeout(60)
        client.connect(("127.0.0.1", server.http.base_url.port))
        yield client


@pytest.mark.parametrize(("sent", "answer"), [(0, b""), (30, b""), (-3, b"HTTP/1.1 408")])
def test_a_request_that_does_not_arrive_is_given_up(server, monkeypatch, sent, answer):
    monkeypatch.setattr(connection, "READ_SECONDS", 0.2)
    with raw_client(server) as client:
        client.sendall(raw_request(prompt="a")[:sent])
        assert client.recv(12) == answer


def test_a_long_answer_is_not_given_up(server, held, monkeypatch):
    monkeypatch.setattr(connection, "READ_SECONDS", 0.2)
    with raw_client(server) as client:
        client.sendall(raw_request(prompt="a", max_tokens=2))
        time.sleep(0.4)
        held.set()
        assert client.recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize("patience", [600, 0.2])
def test_a_client_that_stops_reading_holds_neither_the_queue_nor_a_shutdown(
    checkpoint, platform, monkeypatch, patience
):
    monkeypatch.setattr(connection, "WRITE_SECONDS", patience)
    engine = load_tiny(checkpoint, platform)._engine
    large = {"prompt": "a" * 200, "echo": True, "logprobs": 20, "max_tokens": 2, "stream": True}
    with ExitStack() as sockets, in_a_thread(engine, most_requests=1, send_bytes=4096) as server:
        stalled = sockets.enter_context(raw_client(server))
        stalled.sendall(raw_request(**large))
        assert stalled.recv(12) == b"HTTP/1.1 200"
        server.wait_for(200, "zoo_tokens_total", kind="prompt")
        assert server.api.completions.create(model="tiny", prompt="a", max_tokens=1).choices
        if patience > 1:  # otherwise it is still connected, and the server must stop all the same
            stalled.close()


def ask_32_times(client, model):
    """Every fifth client leaves after its first piece. The others get what they would alone."""

    def ask(number, cancel=False):
        messages = [{"role": "user", "content": QUESTIONS[number % 8]}]
        call = {"model": model, "messages": messages, "seed": number % 8}
        call |= {"max_tokens": 800 if cancel else 6, "extra_body": {"ignore_eos": True}}
        with client.api.chat.completions.create(**call, stream=True) as stream:
            pieces = (chunk.choices[0].delta.content for chunk in stream)
            return next(filter(None, pieces)) if cancel else "".join(pieces)

    alone = [ask(number) for number in range(8)]
    cancels = [number % 5 == 0 for number in range(32)]
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(ask, range(32), cancels))
    client.wait_for(sum(cancels), "zoo_requests_total", outcome="cancelled")
    assert client.metric("zoo_cache_pages_used") == 0
    assert len(set(alone) - {""}) == 8
    for number, (text, cancelled) in enumerate(zip(together, cancels, strict=True)):
        assert text == alone[number % 8][: max(len(text), 1) if cancelled else None]


def test_32_clients_get_what_they_would_alone_and_no_page_leaks(checkpoint, platform):
    engine = load_tiny(checkpoint, platform)._engine
    with in_a_thread(engine, cache_tokens=20 * 128, most_requests=32) as client:
        ask_32_times(client, "tiny")


@pytest.mark.slow
def test_sigterm_drains_across_two_ranks(checkpoint, model):
    options = ("--platform", "emu", "--dtype", "float32", "--tensor-parallel-size", 2)
    with in_a_process(checkpoint, *options) as (process, client):
        call = {"model": str(checkpoint), "prompt": "a", "max_tokens": 60, "temperature": 0}
        stream = client.api.completions.create(**call, stream=True)
        first = next(stream)
        process.send_signal(signal.SIGTERM)
        text = "".join(chunk.choices[0].text for chunk in [first, *stream])
        _, err = process.communicate()
        with pytest.raises(httpx2.TransportError):
            client.http.get("/health")
    assert (process.returncode, text) == (0, model.generate(["a"], 60)[0].text)
    assert "to test a deployment before the card is" in err


@pytest.mark.slow
def test_a_server_runs_an_override(checkpoint, tmp_path):
    text = f"mlp_swiglu={save_variant(tmp_path / 'mine.py', gain=30.0)}:swiglu"
    plain, own = (zoo_core.load(checkpoint, override=o).generate(["a"], 9)[0] for o in (None, text))
    with in_a_process(checkpoint, "--override", text) as (_, client):
        call = {"model": str(checkpoint), "prompt": "a", "max_tokens": 9, "temperature": 0}
        assert client.api.completions.create(**call).choices[0].text == own.text != plain.text


def test_a_port_in_use_and_bad_options(zoo, checkpoint):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = zoo("serve", checkpoint, "--port", taken.getsockname()[1])
    assert (status, "Address already in use" in err) == (2, True)
    assert f"to 2147483648, not {10**20}" in zoo("serve", "a/b", "--cache-tokens", 10**20)[2]
    assert "deepseek_v32, deepseek_v4" in zoo("serve", checkpoint, "--chat-format", "xml")[2]
    assert "--api-key must be" in zoo("serve", checkpoint, "--api-key", "")[2]


@pytest.mark.slow
@pytest.mark.hub
def test_32_clients_of_smollm2(platform):
    options = ("--dtype", "float32", "--platform", platform, "--cache-tokens", 20 * 128)
    with in_a_process("smollm2-135m", *options) as (_, client):
        ask_32_times(client, "smollm2-135m")
