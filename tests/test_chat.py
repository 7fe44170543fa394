"""Prompts, streams, reasoning, tool calls and grammars. No model runs here."""

import json
import random
from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import (
    ASSISTANT,
    BOS,
    CLOCK,
    DEEPSEEK_TAGS,
    DSML,
    END,
    EOS,
    QWEN_TAGS,
    START,
    USER,
    WEATHER,
    save_chat_tokenizer,
    save_sentencepiece_tokenizer,
)

from zoo_core import ZooError
from zoo_core.plugin import ChatFormat
from zoo_core.runtime.chat.answer import Answer, AnswerForm
from zoo_core.runtime.chat.grammar import GrammarCompiler
from zoo_core.runtime.chat.messages import Chat
from zoo_core.runtime.chat.prompt import ChatEncoder
from zoo_core.runtime.chat.stream import TextStream
from zoo_core.runtime.checkpoint.tokenizer import Tokenizer
from zoo_deepseek_v3_2.chat import FORMAT as V32
from zoo_deepseek_v4.chat import FORMAT as V4
from zoo_qwen3.chat import FORMAT as QWEN3
from zoo_qwen3_5.chat import FORMAT as QWEN3_5

FORMATS = {"qwen3": QWEN3, "qwen3.5": QWEN3_5, "v3.2": V32, "v4": V4}
MARKINGS = ["special", "added", "text"]
ASK = [{"role": "user", "content": "Q"}]


class Family:
    def __init__(self, folder, name, marked):
        own = {} if "qwen" in name else {"tags": DEEPSEEK_TAGS, "template": None}
        save_chat_tokenizer(folder, marked=marked, **own)
        self.tokenizer = Tokenizer(folder)
        self.encoder = ChatEncoder(self.tokenizer, FORMATS[name])

    def encode(self, messages=ASK, **fields):
        return self.encoder.encode(Chat.model_validate({"messages": messages, **fields}))

    def prompt(self, *arguments, **fields):
        return self.tokenizer.decode(self.encode(*arguments, **fields)[0], special=True)

    def read(self, said, **fields):
        """The answer of a model that says this text, or these ids."""
        ids = self.tokenizer.encode(said) if isinstance(said, str) else said
        return streamed(self.tokenizer, ids, form=self.encode(**fields)[1])


def streamed(tokenizer, ids, prompt=(), stops=(), form=None):
    stream, answer = TextStream(tokenizer, prompt, stops, form or AnswerForm()), Answer()
    for token in ids:
        if not stream.stopped:
            stream.add(token)
            answer.extend(stream.take())
    stream.end()
    answer.extend(stream.take())
    return answer


def calls_of(answer):
    functions = (call["function"] for call in answer.tool_calls)
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name, marked="added": Family(tmp_path_factory.mktemp("t"), name, marked))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    save_sentencepiece_tokenizer(folder := tmp_path_factory.mktemp("t"), "{{messages[0].content}}")
    return Tokenizer(folder)


@given(st.text("abé😀", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2))
def test_a_stream_hands_out_no_part_of_a_stop_string(family, text, stops):
    tokenizer = family("qwen3").tokenizer
    ends = (text[:end] for end in range(len(text) + 1))
    seen = next((start for start in ends if any(stop in start for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    assert streamed(tokenizer, tokenizer.encode(text), stops=stops).text == expected


@pytest.mark.parametrize(
    ("stop", "text"), [(START, "a"), (f"a{START}b", ""), (f"{START}c", "ab"), ("ab", "")]
)
def test_a_stop_string_may_hold_a_special_token(family, stop, text):
    tokenizer = family("qwen3").tokenizer
    assert streamed(tokenizer, tokenizer.encode(f"a{START}b"), stops=[stop]).text == text


@given(st.text("ab é😀", min_size=1, max_size=5), st.text("ab é😀", max_size=6))
def test_with_sentencepiece_prompt_and_text_decode_as_one(pieces, start, rest):
    prompt, new = pieces.encode(f"b{start}"), pieces.encode(f"b{rest} a")[2:]
    text = streamed(pieces, new, prompt).text
    assert pieces.decode(prompt) + text == pieces.decode(prompt + new)


def test_a_stray_byte_spoils_only_itself(pieces):
    prompt, new = pieces.encode("a"), [*"é".encode(), 0xFF, *pieces.encode("a"), 0xC3]
    assert streamed(pieces, new, prompt).text == "é\ufffd a\ufffd"


def test_with_sentencepiece_an_escaped_token_gains_no_space(pieces):
    chat = Chat.model_validate({"messages": [{"role": "user", "content": "a</s>b"}]})
    assert pieces.decode(ChatEncoder(pieces, ChatFormat()).encode(chat)[0]) == "a</s>b"


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize(
    ("arguments", "said", "reasoning", "text"),
    [
        ({}, "<think>\nhm <é\n</think>\n\n  so \n", "hm <é", "  so \n"),
        ({}, "\n<thin air", "", "\n<thin air"),
        ({}, "use <think> tags", "", "use <think> tags"),
        ({}, "<think>cut </th", "cut </th", ""),
        ({"opened": True}, "hm</think>so", "hm", "so"),
        ({"enable_thinking": False}, f"so{START}", "", "so"),
    ],
)
def test_reasoning_comes_apart(family, marked, arguments, said, reasoning, text):
    answer = family("qwen3", marked).read(said, chat_template_kwargs=arguments)
    assert (answer.reasoning, answer.text) == (reasoning, text)


def dsml(block):
    return (
        f'<{DSML}{block}>\n<{DSML}invoke name="f">\n'
        f'<{DSML}parameter name="text" string="true">  7\n</{DSML}parameter>\n'
        f'<{DSML}parameter name="count" string="false">7</{DSML}parameter>\n'
        f'<{DSML}parameter name="place" string="false">{{"x": [true]}}</{DSML}parameter>\n'
        f'</{DSML}invoke>\n<{DSML}invoke name="clock">\n\n</{DSML}invoke>\n</{DSML}{block}>'
    )


TWO_CALLS = {
    "qwen3": '<tool_call>\n{"name": "f", "arguments": {"text": "  7\\n", "count": 7, "place": '
    '{"x": [true]}}}\n</tool_call>\n<tool_call>\n{"name": "clock"}\n</tool_call>',
    "qwen3.5": "<tool_call>\n<function=f>\n<parameter=text>\n  7\n\n</parameter>\n"
    '<parameter=count>\n7\n</parameter>\n<parameter=place>\n{"x": [true]}\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "v3.2": dsml("function_calls"),
    "v4": dsml("tool_calls"),
}
ARGUMENTS = {"text": "  7\n", "count": 7, "place": {"x": [True]}}


class Place(pydantic.BaseModel):
    x: list[bool]


class Typed(pydantic.BaseModel):
    text: str
    count: int
    place: Place | None


TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": Typed.model_json_schema()}},
    CLOCK,
]


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_each_familys_tool_calls(family, name, marked):
    fields = {"tools": TOOLS, "chat_template_kwargs": {"opened": True, "thinking": True}}
    said = f"hm</think>Wait.\n\n{TWO_CALLS[name]}"
    answer = family(name, marked).read(said, **fields)
    assert (answer.reasoning, answer.text) == ("hm", "Wait.")
    assert calls_of(answer) == [("f", ARGUMENTS), ("clock", {})]
    assert len({call["id"] for call in answer.tool_calls}) == 2
    only = family(name, marked).read(said, parallel_tool_calls=False, **fields)
    assert calls_of(only) == [("f", ARGUMENTS)]
    assert not family(name, marked).read(said, tool_choice="none", **fields).tool_calls


@pytest.mark.parametrize(
    "block",
    ['{"name": "f", "arguments": {}}', "{</tool_call>", "[1]</tool_call>", "</tool_call>"]
    + [f'{{"name": "f", "arguments": {bad}}}</tool_call>' for bad in ("3", '{"x": "\\ud800"}')],
)
def test_a_malformed_or_unfinished_call_comes_back_as_text(family, block):
    assert family("qwen3").read(f"<tool_call>{block}", tools=TOOLS) == Answer(f"<tool_call>{block}")


@pytest.mark.parametrize("name", FORMATS)
def test_a_tag_that_the_model_only_spells_is_text(family, name):
    said = f"<think>a</think>{TWO_CALLS[name]}"
    spelt = family(name).tokenizer.encode_pieces(list(said))
    assert family(name).read(spelt, tools=TOOLS) == Answer(said)


@pytest.mark.parametrize("marked", ["special", "added"])
@pytest.mark.parametrize("name", FORMATS)
def test_no_text_of_a_users_becomes_a_control_token(family, name, marked):
    tested = family(name, marked)

    def chat(text):
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: [text]})}}
        messages = [
            {"role": "system", "content": text + USER[:3]},
            {"role": "system", "content": USER[3:]},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        tool = {"type": "function", "function": {"name": text, "parameters": {text: text}}}
        arguments = {"reasoning_effort": text, "thinking": True}
        ids, _ = tested.encode(messages, tools=[tool], chat_template_kwargs=arguments)
        controls = [tested.tokenizer.added[token] for token in ids if token > 255]
        return controls, tested.tokenizer.decode(ids, special=True)

    typed = "".join([START, END, *QWEN_TAGS, *DEEPSEEK_TAGS])
    (controls, text), (harmless_controls, harmless) = chat(typed), chat("@")
    assert controls == harmless_controls
    assert controls.count(USER) == {"v3.2": 1, "v4": 2}.get(name, 0)
    assert text == harmless.replace("@", typed)


def test_a_model_with_no_format_takes_only_forced_calls(family):
    encoder = ChatEncoder(family("qwen3").tokenizer, ChatFormat())
    chat = {"messages": ASK, "tools": [CLOCK]}
    assert encoder.encode(Chat.model_validate(chat | {"tool_choice": "required"}))[1].must_call
    with pytest.raises(ZooError, match="cannot read its tool calls"):
        encoder.encode(Chat.model_validate(chat))


def test_a_tokenizer_in_plain_utf8_is_not_rewritten(tmp_path, monkeypatch):
    save_chat_tokenizer(tmp_path)
    written, write = [], Path.write_text
    monkeypatch.setattr(Path, "write_text", lambda p, *a: written.append(p.name) or write(p, *a))
    assert Tokenizer(tmp_path).encode(END) == [256]
    assert "tokenizer_config.json" in written
    assert "tokenizer.json" not in written


def test_reasoning_that_a_client_left_in_an_earlier_answer_reaches_the_template(family):
    inline = {"role": "assistant", "content": "<think>\nR\n</think>\n\nA"}
    apart = {"role": "assistant", "content": "A", "reasoning_content": "R"}
    encode = family("qwen3").encode
    assert encode([*ASK, inline, *ASK])[0] == encode([*ASK, apart, *ASK])[0]


TURNS = {
    "s": {"role": "system", "content": "S"},
    "u": ASK[0],
    "a": {"role": "assistant", "content": "A", "reasoning_content": "R"},
    "c": {
        "role": "assistant",
        "reasoning_content": "R",
        "tool_calls": [
            {"id": "1", "function": {"name": "f", "arguments": json.dumps(ARGUMENTS)}},
            {"id": "2", "function": {"name": "clock", "arguments": ""}},
        ],
    },
    "1": {"role": "tool", "content": "one", "tool_call_id": "1"},
    "2": {"role": "tool", "content": "two", "tool_call_id": "2"},
}
ASKED = f"{USER}Q{ASSISTANT}"


@pytest.mark.parametrize(
    ("name", "roles", "thinking", "expected"),
    [
        ("v3.2", "suau", False, f"S{ASKED}</think>A{EOS}{ASKED}</think>"),
        ("v4", "suau", False, f"S{ASKED}</think>A{EOS}{ASKED}</think>"),
        ("v3.2", "uau", True, f"{ASKED}</think>A{EOS}{ASKED}<think>"),
        ("v4", "uau", True, f"{ASKED}</think>A{EOS}{ASKED}<think>"),
        ("v3.2", "uu", True, f"{ASKED}</think>{ASKED}<think>"),
        ("v4", "uu", False, f"{USER}Q\n\nQ{ASSISTANT}</think>"),
        ("v4", "usu", False, f"{USER}QS{ASKED}</think>"),
        (
            *("v3.2", "uc12", True),
            f"{ASKED}<think>R</think>\n\n{TWO_CALLS['v3.2']}{EOS}\n\n<function_results>\n"
            "<result>one</result>\n<result>two</result>\n</function_results>\n\n<think>",
        ),
        (
            *("v4", "uc21", False),
            f"{ASKED}</think>\n\n{TWO_CALLS['v4']}{EOS}{USER}<tool_result>one</tool_result>\n\n"
            f"<tool_result>two</tool_result>{ASSISTANT}</think>",
        ),
    ],
)
def test_deepseeks_prompts_are_those_of_its_encoders(family, name, roles, thinking, expected):
    messages, arguments = [TURNS[role] for role in roles], {"thinking": thinking}
    assert family(name).prompt(messages, chat_template_kwargs=arguments) == BOS + expected


def test_deepseeks_tools_and_effort(family):
    messages = [TURNS[role] for role in "suau"]
    prompt = family("v4").prompt(messages, tools=[CLOCK], reasoning_effort="max")
    assert prompt.startswith(f"{BOS}Reasoning Effort: Absolute maximum")
    assert '### Available Tool Schemas\n\n{"name": "clock"}\n\n' in prompt
    assert prompt.endswith(f"calls.\n{ASKED}<think>R</think>A{EOS}{ASKED}<think>")
    prompt = family("v3.2").prompt(tools=[CLOCK], reasoning_effort="none")
    assert prompt.startswith(f"{BOS}\n\n## Tools\n\n")
    assert prompt.endswith(f'<functions>\n{{"name": "clock"}}\n</functions>\n{ASKED}</think>')


@pytest.mark.parametrize(
    ("name", "roles", "message"),
    [
        *((name, roles, "must end with") for name in ("v3.2", "v4") for roles in ("us", "ua")),
        ("v3.2", "usu", "between a question and its answer"),
        ("v3.2", "ua1", "must follow the assistant's call"),
        ("v3.2", "uc1", "needs its result"),
    ],
)
def test_orders_of_roles_that_deepseek_cannot_answer(family, name, roles, message):
    with pytest.raises(ZooError, match=message):
        family(name).encode([TURNS[role] for role in roles])


class Verdict(pydantic.BaseModel, extra="forbid", strict=True):
    label: Literal["yes", "né"]
    score: int = pydantic.Field(ge=0, le=99)
    why: str = pydantic.Field(max_length=4)
    place: Place | None = None


VERDICT = {"type": "json_schema", "json_schema": {"schema": Verdict.model_json_schema()}}


def compiled(tested, form, ends):
    size = tested.tokenizer.size
    return GrammarCompiler(tested.tokenizer, tested.encoder.controls, ends, size).compile(form)


def wander(tested, seed, start="", **fields):
    """The answer of a model that says `start`, and then any token that the grammar allows."""
    form, tokenizer, chooser = tested.encode(**fields)[1], tested.tokenizer, random.Random(seed)
    grammar, ids, closers = (
        compiled(tested, form, tokenizer.end_tokens),
        [],
        tokenizer.encode(f"]}}{END}"),
    )
    script = iter(tokenizer.encode(start))
    while not grammar.finished:
        allowed = np.flatnonzero(grammar.allowed(tokenizer.size)).tolist()
        closing = [token for token in closers if token in allowed and chooser.random() < 0.5]
        quote = [t for t in tokenizer.encode('"') if t in allowed and chooser.random() < 0.2]
        ids.append(next(script, chooser.choice(closing or quote or allowed)))
        assert ids[-1] in allowed
        grammar.advance(ids[-1])
    return streamed(tokenizer, ids, form=form)


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize(
    ("arguments", "start"),
    [({}, "<think>\nhm\n</think>\n\n"), ({"opened": True}, "hm</think>"), ({}, "{")],
)
def test_a_schema_holds_the_answer_and_leaves_the_reasoning_free(family, marked, arguments, start):
    fields = {"response_format": VERDICT, "chat_template_kwargs": arguments}
    for seed in range(4):
        answer = wander(family("qwen3", marked), seed, start, **fields)
        assert Verdict.model_validate_json(answer.text).label in ("yes", "né")
        assert answer.reasoning == ("hm" if "hm" in start else "")


@pytest.mark.parametrize("name", FORMATS)
def test_a_forced_call_fits_its_tools_schema(family, name):
    fields = {"tools": [WEATHER, CLOCK], "reasoning_effort": "none"}
    answers = [wander(family(name), seed, tool_choice="required", **fields) for seed in range(12)]
    assert {(a.text, len(a.tool_calls) > 1) for a in answers} == {("", False), ("", True)}
    for function, arguments in (call for answer in answers for call in calls_of(answer)):
        assert arguments.pop("hot", True) in (True, False)
        assert (function, *arguments.items()) in [
            *(("weather", ("city", city)) for city in ("Oslo", "Zürich")),
            ("clock",),
        ]
    assert calls_of(wander(family(name), 0, tool_choice=CLOCK, **fields)) == [("clock", {})]


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_under_a_schema_the_model_may_still_call_tools(family, name, marked):
    fields = {"tools": TOOLS, "response_format": VERDICT, "reasoning_effort": "none"}
    answer = wander(family(name, marked), 0, TWO_CALLS[name] + END, **fields)
    assert calls_of(answer) == [("f", ARGUMENTS), ("clock", {})]


def test_a_grammar_ends_with_no_end_token(family):
    tested = family("qwen3")
    grammar = compiled(tested, AnswerForm(schema={"type": "null"}), ends=())
    for token in tested.tokenizer.encode("null"):
        assert np.flatnonzero(grammar.allowed(tested.tokenizer.size)).tolist() == [token]
        grammar.advance(token)
    assert grammar.finished
