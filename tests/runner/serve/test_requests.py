"""What real clients send: evaluation harnesses, reasoning, tools and sampling settings."""

import json
import shutil
from itertools import cycle
from typing import Literal

import pydantic
import pytest
import torch
from support.chats import (
    CLOCK,
    END,
    START,
    TEMPLATE,
    WEATHER,
    save_chat_tokenizer,
    save_sentencepiece_tokenizer,
)
from support.checkpoints import edit_json, save_checkpoint, transformers_logits
from support.serving import in_a_thread, load_tiny

import zoo_core
from zoo_runner.engine import decoding
from zoo_runner.engine.model import Model
from zoo_runner.serve.schemas import ChatBody, CompletionBody, checkpoint_defaults
from zoo_runner.serve.server import Server

ASK = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>'


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("chat"), eos_token_id=300)
    save_chat_tokenizer(folder)
    return folder


@pytest.fixture
def says(engine, server, monkeypatch):
    """Make the server and `generate` favour this text, each time that they are asked."""

    def script(text):
        tokens = cycle(engine.tokenizer.encode(text + END))

        def download(outputs, rows):
            token = next(tokens)
            return [token], dict.fromkeys(rows, 99 * torch.eye(320)[token])

        monkeypatch.setattr(decoding, "_download", download)

    return script


@pytest.fixture
def prompts(engine, monkeypatch):
    seen = []

    def request(prompt, *rest, make=engine.request):
        seen.append(engine.tokenizer.decode(prompt, special=True))
        return make(prompt, *rest)

    monkeypatch.setattr(engine, "request", request)
    return seen


def complete(server, **body):
    answer = server.http.post("/v1/completions", json=body)
    assert answer.status_code == 200, answer.text
    return answer.json()


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_prompts_logprobs(server, model, checkpoint, max_tokens):
    tokenizer, texts = model._engine.tokenizer, [f"{START}né!", "a"]
    ids = [tokenizer.encode(text) for text in texts]
    call = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    answer = complete(server, prompt=ids, **call)
    assert answer["choices"] == complete(server, prompt=texts, **call)["choices"]
    assert answer["usage"]["completion_tokens"] == 2 * max_tokens
    for text, prompt, choice in zip(texts, ids, answer["choices"], strict=True):
        tokens, logprobs = prompt + choice["token_ids"], choice["logprobs"]
        rows = transformers_logits(checkpoint, tokens)[:-1, : tokenizer.size].log_softmax(1)
        own = [float(row[token]) for row, token in zip(rows, tokens[1:], strict=True)]
        assert logprobs["token_logprobs"] == pytest.approx([None, *own], abs=1e-4)
        best = [top and max(top.values()) for top in logprobs["top_logprobs"]]
        assert best == pytest.approx([None, *rows.amax(1).tolist()], abs=1e-4)
        assert choice["text"] == text + tokenizer.decode(choice["token_ids"])
        assert choice["finish_reason"] == "length"
    offsets = answer["choices"][0]["logprobs"]["text_offset"]
    assert offsets == [0, 12, 13, 14, 14, 15][: 5 + max_tokens]


def test_echo_streamed_and_without_logprobs_and_of_the_whole_context(server):
    call = {"model": "tiny", "prompt": "abc", "echo": True, "seed": 1, "max_tokens": 5}
    whole = server.api.completions.create(**call, logprobs=0).choices[0]
    chunks = [c.choices[0] for c in server.api.completions.create(**call, logprobs=0, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert [token for chunk in chunks for token in chunk.logprobs.tokens] == whole.logprobs.tokens
    assert complete(server, prompt="a" * 1024, echo=True, max_tokens=0)["choices"][0]["text"] == (
        "a" * 1024
    )


def test_with_sentencepiece_the_first_space_is_kept(folder, platform):
    saved = save_sentencepiece_tokenizer(folder)
    bias = {saved.convert_tokens_to_ids("\u2581a"): 100}
    with in_a_thread(load_tiny(folder, platform)._engine) as server:
        answer = complete(server, prompt="ab", max_tokens=2, logit_bias=bias, echo=True, logprobs=0)
    (choice,) = answer["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("ab a a", [0, 1, 2, 4])


def test_a_completions_top_logprobs_include_the_sampled_token(server):
    found = complete(server, prompt="a", logprobs=1, temperature=2, seed=0)["choices"][0][
        "logprobs"
    ]
    tops = zip(found["tokens"], found["top_logprobs"], strict=True)
    assert [top[token] for token, top in tops] == found["token_logprobs"]
    assert max(map(len, found["top_logprobs"])) == 2


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{**ASK[0], "name": "Ann"}, {"role": "assistant", "content": None}, *ASK]},
        {"metadata": {"a": "b"}, "service_tier": "auto", "prompt_cache_key": "k", "store": True},
        {"messages": [{"role": "assistant", "content": "A", "refusal": "", "prefix": False}, *ASK]},
        {"separate_reasoning": True, "documents": [], "mm_processor_kwargs": {"fps": 2}},
        {"return_tokens_as_token_ids": False, "extra_body": {}},
        {"parallel_tool_calls": False, "tool_choice": "auto", "tools": []},
        {"stop": "", "stop_token_ids": [], "best_of": 1, "min_tokens": 0, "top_k": -1},
        {"stream_options": {"continuous_usage_stats": True}, "response_format": {"type": "text"}},
    ],
)
def test_fields_that_change_nothing_are_taken(server, fields):
    answer = server.http.post(
        "/v1/chat/completions", json={"messages": ASK, "max_tokens": 1, **fields}
    )
    assert answer.status_code == 200, answer.text


@pytest.mark.parametrize(
    "settings",
    [
        {"presence_penalty": 1.5, "top_k": 3},
        {"frequency_penalty": -2},
        {"repetition_penalty": 0.2},
        {"min_p": 0.7},
        {"top_p": 0},
        {"logit_bias": {65: 5}},
    ],
)
def test_sampling_settings_apply_as_in_generate(server, model, settings):
    def tokens(**more):
        answer = complete(server, prompt="aaaa", seed=3, max_tokens=12, ignore_eos=True, **more)
        return answer["choices"][0]["token_ids"]

    assert tokens(**settings) != tokens(**dict([*settings.items()][1:]))
    (expected,) = model.generate(["aaaa"], 12, 1.0, True, seed=3, **settings)
    assert tokens(**settings) == expected.token_ids


def test_stop_token_ids_and_a_special_tokens_text_stop(server, model, says):
    says(f"ab{START}cd")
    (b,) = model._engine.tokenizer.encode("b")
    (choice,) = complete(server, prompt="a", stop_token_ids=[b], ignore_eos=True)["choices"]
    assert (choice["text"], choice["token_ids"][-1], choice["finish_reason"]) == ("a", b, "stop")
    says(f"ab{START}cd")
    (choice,) = complete(server, prompt="a", stop=START)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("ab", "stop")


def test_n_choices_take_the_following_seeds(server):
    answer = complete(server, prompt=["a", "bc"], n=2, seed=7, max_tokens=3, ignore_eos=True)
    alone = [
        complete(server, prompt=prompt, seed=seed, max_tokens=3, ignore_eos=True)["choices"][0]
        for prompt in ("a", "bc")
        for seed in (7, 8)
    ]
    assert answer["choices"] == [choice | {"index": n} for n, choice in enumerate(alone)]
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (3, 12)


def test_each_streamed_choice_has_its_role_and_usage_can_be_continuous(server):
    call = {"model": "tiny", "messages": ASK, "n": 2, "max_tokens": 2, "seed": 0, "stream": True}
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = server.api.chat.completions.create(**call, stream_options=options)
    assert [chunk.choices[0].index for chunk in chunks if chunk.choices[0].delta.role] == [0, 1]
    assert [chunk.usage.completion_tokens for chunk in (*chunks, last)] == [0, 1, 1, 2, 3, 4, 4]


def test_the_checkpoints_defaults_yield_to_a_requests_own(folder, platform):
    path = folder / "generation_config.json"
    edit_json(path, temperature=0.6, top_k=20, top_p=None, max_new_tokens=99, do_sample=True)
    defaults = checkpoint_defaults(folder)
    plain = CompletionBody.parse(b'{"prompt": "a", "top_k": null}').sampling(defaults)
    assert (plain.temperature, plain.top_k, plain.top_p, plain.max_tokens) == (0.6, 20, 1, 99)
    body = json.dumps({"messages": ASK, "temperature": 0, "top_k": -1, "max_tokens": 5}).encode()
    own = ChatBody.parse(body).sampling(defaults, 1024)
    assert (own.temperature, own.top_k, own.max_tokens) == (0, -1, 5)
    edit_json(path, do_sample=False)
    tiny = load_tiny(folder, platform)
    (greedy,) = tiny.generate([[5]], 6)
    with in_a_thread(tiny._engine, defaults=checkpoint_defaults(folder)) as server:
        assert (
            complete(server, prompt=[5], max_tokens=6)["choices"][0]["token_ids"]
            == greedy.token_ids
        )
    edit_json(path, top_p=7)
    with pytest.raises(zoo_core.ZooError, match=r"generation_config\.json: top_p must be"):
        checkpoint_defaults(folder)


def test_template_arguments_and_earlier_reasoning_reach_the_template(server, prompts):
    earlier = {"role": "assistant", "content": "A", "reasoning_content": "R", "name": "-bot"}
    call = {"model": "tiny", "max_tokens": 1, "messages": [earlier, *ASK]}
    extra = {"chat_template_kwargs": {"enable_thinking": False}}
    server.api.chat.completions.create(**call, reasoning_effort="low", extra_body=extra)
    assert prompts == [
        f"low{START}assistant-bot:<think>R</think>A{END}{START}user:Hi{END}"
        f"{START}assistant:<think>\n\n</think>\n\n"
    ]


def test_reasoning_comes_apart_from_the_answer(server, model, says):
    says("<think>\nWhy?\n</think>\n\nSo.")
    call = {"model": "tiny", "messages": ASK}
    message = server.api.chat.completions.create(**call).choices[0].message
    assert (message.reasoning_content, message.content) == ("Why?", "So.")
    deltas = [c.choices[0].delta for c in server.api.chat.completions.create(**call, stream=True)]
    assert [delta.reasoning_content for delta in deltas if delta.reasoning_content] == [*"Why?"]
    assert [delta.content for delta in deltas if delta.content] == [*"So."]
    thoughts = []
    (completion,) = model.generate([ASK], 99, on_reasoning=lambda _, text: thoughts.append(text))
    assert (completion.reasoning_content, completion.text, thoughts) == ("Why?", "So.", [*"Why?"])


def test_zoo_run_shows_the_reasoning_on_stderr(zoo, model, says, monkeypatch):
    monkeypatch.setattr("zoo_runner.api.load", lambda *_, **__: model)
    says("<think>\nWhy?\n</think>\n\nSo.")
    assert zoo("run", "tiny", "--prompt", "Hi") == (0, "So.\n", "Why?\n\n")
    says("<think>")
    assert zoo("run", "tiny", "--prompt", "Hi", "--no-thinking") == (0, "<think>\n", "")
    assert "which --raw skips" in zoo("run", "tiny", "--prompt", "Hi", "--thinking", "--raw")[2]


def test_tool_calls_go_to_the_client_and_come_back_with_their_results(server, model, says, prompts):
    says(f"{CALL}\n{CALL}")
    call = {"model": "tiny", "tools": [WEATHER, CLOCK]}
    (choice,) = server.api.chat.completions.create(messages=ASK, **call).choices
    with server.api.chat.completions.stream(messages=ASK, **call) as stream:
        (streamed,) = stream.get_final_completion().choices
    for one in (choice, streamed):
        calls = [(c.function.name, c.function.arguments) for c in one.message.tool_calls]
        assert calls == [("weather", '{"city": "Zürich"}')] * 2
        assert (one.finish_reason, one.message.content or None) == ("tool_calls", None)
    (completion,) = model.generate([ASK], 200, tools=call["tools"])
    assert (completion.finish_reason, len(completion.tool_calls)) == ("tool_calls", 2)
    says("Cold.")
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "3 °C"}
    for said in (choice.message, streamed.message.model_dump()):
        (last,) = server.api.chat.completions.create(messages=[*ASK, said, result], **call).choices
        assert (last.message.content, last.finish_reason) == ("Cold.", "stop")
        assert CALL.replace("\n", "") * 2 + END in prompts[-1]
        assert prompts[-1].startswith(json.dumps(call["tools"], ensure_ascii=False))


XML_CALL = "<tool_call><function=weather><parameter=hot>true</parameter></function></tool_call>"


def test_a_qwen3_whose_template_asks_for_xml_calls_in_xml(checkpoint, tmp_path, platform, says):
    save_chat_tokenizer(
        shutil.copytree(checkpoint, tmp_path / "c"), template="<function=" + TEMPLATE
    )
    says(XML_CALL)
    (completion,) = load_tiny(tmp_path / "c", platform).generate([ASK], 200, tools=[WEATHER])
    assert [call["function"]["arguments"] for call in completion.tool_calls] == ['{"hot": true}']


@pytest.mark.slow
def test_an_option_overrides_the_chat_format(zoo, checkpoint, says, monkeypatch):
    def run(server, listener):
        says(XML_CALL)
        calls.extend(
            Model(server.worker.engine).generate([ASK], 200, tools=[WEATHER])[0].tool_calls
        )

    calls = []
    monkeypatch.setattr(Server, "compile_every_variant", lambda _: None)
    monkeypatch.setattr(Server, "run", run)
    options = ("--port", 0, "--platform", "emu", "--dtype", "float32", "--cache-tokens", 1024)
    assert zoo("serve", checkpoint, *options, "--tool-call-parser", "qwen3_coder")[0] == 0
    assert [call["function"]["name"] for call in calls] == ["weather"]


def test_a_seed_of_minus_one_is_no_seed(server):
    answers = [
        complete(server, prompt="a", seed=-1, max_tokens=8, ignore_eos=True) for _ in range(2)
    ]
    assert answers[0]["choices"] != answers[1]["choices"]


def test_min_tokens_puts_off_end_tokens_and_stop_strings(server, engine):
    (end,), (a,) = engine.tokenizer.encode(END), engine.tokenizer.encode("a")

    def tokens(**more):
        return complete(server, prompt="a", temperature=0, **more)["choices"][0]["token_ids"]

    assert tokens(logit_bias={end: 100, a: 50}, min_tokens=3) == [a, a, a, end]
    assert tokens(logit_bias={a: 50}, min_tokens=3, stop="a") == [a] * 4
    assert tokens(structured_outputs={"choice": ["a"]}, min_tokens=3) == [a]


def test_enable_thinking_at_the_top_level(server, prompts):
    call = {"model": "tiny", "max_tokens": 1, "messages": ASK}
    for enabled in (True, False):
        server.api.chat.completions.create(**call, extra_body={"enable_thinking": enabled})
    assert prompts[1] == prompts[0] + "<think>\n\n</think>\n\n"


def test_openais_stream_helper_gets_one_logprob_for_each_token(server):
    call = {"model": "tiny", "messages": ASK, "n": 2, "logprobs": True, "max_tokens": 3, "seed": 0}
    with server.api.chat.completions.stream(**call) as stream:
        list(stream)
        choices = stream.current_completion_snapshot.choices
    assert [len(choice.logprobs.content) for choice in choices] == [3, 3]


class Mood(pydantic.BaseModel):
    mood: Literal["glad", "sad"]
    sure: bool


def test_random_weights_are_held_to_a_schema_and_to_a_call(server, model):
    call = {"model": "tiny", "messages": ASK, "reasoning_effort": "none", "seed": 0}
    (choice,) = server.api.chat.completions.parse(**call, response_format=Mood).choices
    assert (type(choice.message.parsed), choice.finish_reason) == (Mood, "stop")
    named = {"type": "function", "function": {"name": "weather"}}
    tools = {"tools": [CLOCK, WEATHER], "tool_choice": named}
    (choice,) = server.api.chat.completions.create(**call, **tools).choices
    (made,) = choice.message.tool_calls
    assert made.function.name == "weather"
    assert json.loads(made.function.arguments)["city"] in ("Oslo", "Zürich")
    wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["up", "down"]}}}
    text = complete(server, prompt="a", temperature=0, response_format=wanted)["choices"][0]["text"]
    assert text in ('"up"', '"down"')
    assert model.generate(["a"], response_format=wanted)[0].text == text
