"""No request ends the server or holds up the others. Benchmark `isolation` has the times."""

import signal
import socket
import threading
import time
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import CLOCK, END, save_chat_tokenizer
from support.checkpoints import save_checkpoint
from support.costly import ASK, chain, held_to, optional, patterns, post
from support.serving import in_a_process, in_a_thread, raw_request

from zoo_runner.chat import grammar
from zoo_runner.serve import preprocessing, worker

PLAIN = {"prompt": "a", "max_tokens": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("limits"), eos_token_id=300)
    save_chat_tokenizer(folder)
    return folder


@pytest.fixture(scope="module")
def server(engine):
    before = {*psutil.Process().children()}
    with in_a_thread(engine, most_requests=256) as client:
        assert post(client, held_to({})).status_code == 200
        (client.grammar_server,) = {*psutil.Process().children()} - before
        yield client


def grammars(server, count):
    """Waits until so many requests have a process for their grammar."""
    deadline = time.monotonic() + 120
    while len(found := server.grammar_server.children()) != count:
        assert time.monotonic() < deadline, f"there are {len(found)} grammars, not {count}"
        time.sleep(0.02)
    return found


def function(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


REFUSED = {
    "a long chain": (lambda: held_to(chain(1500)), "nested too deeply"),
    "a forced one": (
        lambda: (
            {"messages": ASK, "tools": [function({"$ref": "#/nowhere"})]}
            | {"tool_choice": "required", "stream": True}
        ),
        "tools: the schema cannot be used",
    ),
    "itself": (lambda: held_to({"$ref": "#"}), "the schema cannot be used"),
    "a bad regex": (lambda: PLAIN | {"structured_outputs": {"regex": "("}}, "regex cannot be"),
    "a bad grammar": (lambda: PLAIN | {"structured_outputs": {"grammar": "a ::="}}, "grammar can"),
    "two": (lambda: held_to({}) | {"structured_outputs": {"regex": "a"}}, "only one"),
    "numbers": (lambda: {"messages": [1] * 300_000}, "messages"),
    "messages": (lambda: {"messages": ASK * 10_001}, "at most 10000"),
    "tools": (lambda: {"messages": ASK, "tools": [CLOCK] * 1025}, "at most 1024"),
    "values": (lambda: {"messages": ASK, "tools": [function({"enum": [1] * 250_000})]}, "250,000"),
    "brackets": (lambda: PLAIN | {"metadata": [[]] * 140_000}, "opening brackets"),
    "fields": (lambda: {str(n): n for n in range(9999)} | PLAIN, "0 is not supported"),
    "text": (lambda: {"prompt": "a" * 10**6}, "has over 65472 tokens"),
    "markup": (lambda: {"messages": [{"role": "user", "content": END * 9999}]}, "has over"),
    "stop ids": (lambda: PLAIN | {"stop_token_ids": [1] * 1025}, "at most 1024"),
    "biases": (
        lambda: PLAIN | {"logit_bias": dict.fromkeys(range(60_000), 1), "n": 255},
        "0 to 319",
    ),
    "echo": (
        lambda: {"prompt": "a" * 1000, "echo": True, "logprobs": 20, "n": 255},
        "over 1,048,576 log-probabilities",
    ),
    "min_tokens": (lambda: PLAIN | {"min_tokens": 3}, "at most max_tokens"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_past_a_limit_only_that_request_is_refused(server, name):
    make, message = REFUSED[name]
    answer = post(server, make())
    assert answer.status_code == 400
    assert message in answer.json()["error"]["message"]
    assert post(server, PLAIN).status_code == 200


def test_a_wide_schema_is_answered_and_compiled_once_for_all_choices(server, engine, monkeypatch):
    sources, compile_grammar = [], engine.compile_grammar
    monkeypatch.setattr(
        engine, "compile_grammar", lambda s: sources.append(s) or compile_grammar(s)
    )
    choices = post(server, held_to(optional(600)) | {"n": 8}).json()["choices"]
    assert {choice["message"]["content"][:3] for choice in choices} <= {'{"p', "{}"}
    assert (len(choices), len(sources)) == (8, 1)
    grammars(server, 0)


def test_a_compile_has_a_limit_on_cpu_time(server, monkeypatch):
    monkeypatch.setattr(grammar, "CPU_SECONDS", 0.05)
    assert "more than 0.05 s of CPU time" in post(server, held_to(patterns(1000))).text


def test_slow_compiles_hold_up_no_one_and_end_when_their_clients_leave(server, monkeypatch):
    monkeypatch.setattr(grammar, "CPU_SECONDS", 600)
    with ExitStack() as clients:
        for _ in range(6):
            client = socket.create_connection(("127.0.0.1", server.http.base_url.port))
            body = held_to(patterns(5000)) | {"n": 8}
            clients.enter_context(client).sendall(raw_request("chat/completions", **body))
        grammars(server, 6)
        assert post(server, PLAIN).status_code == post(server, held_to({})).status_code == 200
        grammars(server, 6)
    grammars(server, 0)


def test_a_grammar_that_stalls_or_dies_in_mid_answer_costs_only_its_request(server):
    grammars(server, 0)
    endless = {"structured_outputs": {"regex": "a{2000}"}}
    stream = server.api.completions.create(
        model="tiny", prompt="a", max_tokens=1000, stream=True, extra_body=endless
    )
    (process,) = grammars(server, 1)
    process.send_signal(signal.SIGSTOP)
    try:
        assert post(server, PLAIN | {"max_tokens": 5}).json()["usage"]["completion_tokens"] == 5
    finally:
        process.kill()
    with pytest.raises(Exception, match="the regex cannot be used") as raised:
        list(stream)
    assert raised.value.type == "invalid_request_error"
    server.wait_for(0, "zoo_cache_pages_used")


def test_many_choices_take_turns_with_a_later_request(server, engine, monkeypatch):
    step, may_run, order = engine.step, threading.Event(), []

    def gated_step():
        ran = step() if may_run.wait(0.01) else []
        order.extend(request.prompt_length for request in ran)
        return ran

    monkeypatch.setattr(engine, "step", gated_step)
    call = {"model": "tiny", "max_tokens": 1, "stream": True}
    with ExitStack() as streams:
        streams.enter_context(server.api.completions.create(**call, prompt="a" * 120, n=200))
        later = streams.enter_context(server.api.completions.create(**call, prompt="bb"))
        server.wait_for(201, "zoo_requests_waiting")
        may_run.set()
        list(later)
    assert order.index(2) < 10
    server.wait_for(0, "zoo_requests_waiting")


def test_only_some_of_a_calls_choices_run_at_once(server, engine, monkeypatch):
    step, sizes = engine.step, []
    monkeypatch.setattr(engine, "step", lambda: sizes.append(len(ran := step())) or ran)
    monkeypatch.setattr(worker, "_CHOICES_AT_ONCE", 3)
    assert post(server, PLAIN | {"n": 7}).json()["usage"]["completion_tokens"] == 14
    assert max(sizes) == 3


def test_an_answer_that_is_not_streamed_holds_a_bounded_number_of_logprobs(server, monkeypatch):
    monkeypatch.setattr(preprocessing, "MOST_LOGPROBS_IN_ALL", 50)
    body = PLAIN | {"max_tokens": 4, "logprobs": 20}
    assert "over 50 log-probabilities" in post(server, body).json()["error"]["message"]
    assert post(server, body | {"stream": True}).text.count("top_logprobs") == 4


def test_health_says_when_a_step_does_not_end(server, engine, monkeypatch):
    step, started, may_end = engine.step, threading.Event(), threading.Event()
    monkeypatch.setattr(engine, "step", lambda: (started.set(), may_end.wait(), step())[-1])
    stream = server.api.completions.create(model="tiny", prompt="a", max_tokens=1, stream=True)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "STALL_SECONDS", 0)
        started.wait()
        health = server.http.get("/health")
    may_end.set()
    assert (health.status_code, health.json()["status"]) == (503, "stalled")
    assert list(stream)
    assert server.http.get("/health").json()["status"] == "ok"


def members(names, values):
    return st.dictionaries(st.sampled_from(names.split()), values, max_size=4)


WORDS = "object array string integer null # #/$defs/a #/properties/a ( ^a+$ date-time function text"
SCALARS = st.sampled_from(
    [*WORDS.split(), "", "<think>", END, "\0é😀", None, True, 0, 1, -1, 2**64, 0.5, 1e308]
)
KEYWORDS = "type properties items $ref $defs anyOf oneOf allOf enum const pattern format required a"
KEYWORDS += " minimum maximum multipleOf minLength maxItems patternProperties text name x-guidance"
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=3) | members(KEYWORDS, v), max_leaves=8
)
SCHEMAS = members(KEYWORDS, VALUES)
CALLS = st.lists(st.fixed_dictionaries({"function": members("name arguments", VALUES)}), max_size=2)
MESSAGES = st.builds(
    lambda role, more: {"role": role, **more},
    st.sampled_from(["user", "assistant", "tool", "system"]),
    members("content tool_calls reasoning function_call name refusal", VALUES | CALLS),
)
SETTINGS = "temperature top_p top_k min_p repetition_penalty seed n min_tokens stop stop_token_ids"
SETTINGS += " logit_bias logprobs echo stream tool_choice reasoning_effort chat_template_kwargs"
BODIES = st.one_of(
    SCHEMAS.map(held_to),
    SCHEMAS.map(lambda s: {"messages": ASK, "tools": [function(s)], "tool_choice": "required"}),
    members("json regex choice grammar", VALUES).map(lambda s: PLAIN | {"structured_outputs": s}),
    st.lists(MESSAGES, max_size=3).map(lambda messages: {"messages": messages}),
    st.builds(dict.__or__, st.sampled_from([PLAIN, {"messages": ASK}]), members(SETTINGS, VALUES)),
    VALUES.map(lambda prompt: {"prompt": prompt}),
)


@settings(max_examples=60)
@given(BODIES)
def test_no_body_gets_a_500(server, body):
    answer = post(server, body | {"max_tokens": 3})
    assert answer.status_code in (200, 400), answer.text
    assert "server_error" not in answer.text


@pytest.mark.slow
def test_the_real_command_outlives_a_crash_and_leaves_no_process(checkpoint):
    with in_a_process(checkpoint, "--platform", "emu") as (process, client):
        assert post(client, held_to(chain(1500))).status_code == 400
        assert (
            post(client, held_to({"const": "<think>"}) | {"max_tokens": 20}).json()["choices"][0][
                "message"
            ]["content"]
            == '"<think>"'
        )
        children = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait() == 0
    assert children
    assert not psutil.wait_procs(children, 60)[1]
