"""Answers that are held to a schema or to a call."""

import random
import re
from functools import cache
from typing import Literal

import numpy as np
import psutil
import pydantic
import pytest
from support.chats import (
    CLOCK,
    END,
    WEATHER,
)
from support.families import (
    ARGUMENTS,
    FORMATS,
    MARKINGS,
    TOOLS,
    TWO_CALLS,
    Place,
    calls_of,
    streamed,
)

from zoo_runner.chat.answer import AnswerForm
from zoo_runner.chat.constraints import Constraint
from zoo_runner.chat.grammar import GrammarCompiler


class Verdict(pydantic.BaseModel, extra="forbid", strict=True):
    label: Literal["yes", "né"]
    score: int = pydantic.Field(ge=0, le=99)
    why: str = pydantic.Field(max_length=4)
    place: Place | None = None


VERDICT = {"type": "json_schema", "json_schema": {"schema": Verdict.model_json_schema()}}


@cache
def compiler(tested, ends):
    return GrammarCompiler(tested.tokenizer, tested.encoder.controls, ends, tested.tokenizer.size)


def compiled(tested, form, ends):
    own = compiler(tested, tuple(ends))
    return own.compile(own.source(form)).new_choice()


def advance(grammar, token):
    grammar.advance(token)
    grammar.wait(60)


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
        advance(grammar, ids[-1])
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


@pytest.mark.parametrize("name", ["qwen3", "v4"])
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
    grammar = compiled(
        tested, AnswerForm(constraint=Constraint("f", "json", '{"type": "null"}')), ends=()
    )
    for token in tested.tokenizer.encode("null"):
        assert np.flatnonzero(grammar.allowed(tested.tokenizer.size)).tolist() == [token]
        advance(grammar, token)
    assert grammar.finished


@pytest.mark.parametrize("marked", ["special", "added"])
def test_a_control_tokens_text_in_a_schema_or_a_name_is_only_its_letters(family, marked):
    text, tested = f"<think>{END}</tool_call>", family("qwen3", marked)
    wanted = {"type": "json_schema", "json_schema": {"schema": {"const": text}}}
    assert wander(tested, 0, response_format=wanted, enable_thinking=False).text == f'"{text}"'
    tool = {"type": "function", "function": {"name": text}}
    answer = wander(tested, 0, tools=[tool], tool_choice=tool, enable_thinking=False)
    assert calls_of(answer) == [(text, {})]


@pytest.mark.parametrize(
    ("wanted", "pattern"),
    [
        ({"choice": ["é/\x7f\n", '"no"', "<think>"]}, 'é/\x7f\n|"no"|<think>'),
        ({"regex": r"^\d{2}/[a-c]\w$"}, r"[0-9]{2}/[a-c]\w"),
        ({"grammar": 'root ::= "a" ("b" | "c")'}, "a[bc]"),
        ({"grammar": 'start: "a" /[bc]/'}, "a[bc]"),
        ({"json": {"enum": [1, 2]}}, "1|2"),
        ({"json": '{"type": "boolean"}'}, "true|false"),
        ({"json_object": True}, r"\{.*\}"),
    ],
)
def test_vllms_structured_outputs(family, wanted, pattern):
    for seed in range(3):
        answer = wander(family("qwen3"), seed, "<think>hm</think>\n\n", structured_outputs=wanted)
        assert answer.reasoning == "hm"
        assert re.fullmatch(pattern, answer.text), answer.text


def test_with_channels_a_grammar_writes_the_headers(family):
    tested, start = family("harmony", "special"), "<|channel|>analysis<|message|>hm<|end|>"
    answer = wander(tested, 0, start, structured_outputs={"choice": ["so"]})
    assert (answer.reasoning, answer.text) == ("hm", "so")
    answer = wander(tested, 0, start, tools=[CLOCK], tool_choice=CLOCK)
    assert (answer.reasoning, calls_of(answer)) == ("hm", [("clock", {})])
    call = "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}<|call|>"
    answer = wander(tested, 0, call + END, tools=[CLOCK], response_format=VERDICT)
    assert calls_of(answer) == [("clock", {})]


def test_a_grammar_server_that_died_is_started_again(family):
    tested, form = family("qwen3"), AnswerForm(constraint=Constraint("f", "regex", "a"))
    own = GrammarCompiler(tested.tokenizer, [], [], tested.tokenizer.size)
    before = psutil.Process().children()
    own.compile(own.source(form)).close()
    (server,) = {*psutil.Process().children()} - {*before}
    server.kill()
    server.wait()
    assert own.compile(own.source(form)).new_choice().allowed(256).sum() == 1
