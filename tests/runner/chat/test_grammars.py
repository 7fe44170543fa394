"""Answers that are held to a schema or to a call."""

import random
from functools import cache
from typing import Literal

import numpy as np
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
    grammar = compiled(
        tested, AnswerForm(constraint=Constraint("f", "json", '{"type": "null"}')), ends=()
    )
    for token in tested.tokenizer.encode("null"):
        assert np.flatnonzero(grammar.allowed(tested.tokenizer.size)).tolist() == [token]
        advance(grammar, token)
    assert grammar.finished
