"""A tool call is what the model wrote, or it is not a call."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.chats import CLOCK, DSML, END, START
from support.families import ARGUMENTS, FORMATS, MARKINGS, TOOLS, TWO_CALLS, calls_of, streamed

from zoo_runner.chat.answer import Answer
from zoo_runner.chat.stream import TextStream

BOTH = [("f", ARGUMENTS), ("clock", {})]


def xml(*pairs):
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in pairs)
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def hermes(members):
    return f"<tool_call>\n{{{members}}}\n</tool_call>"


def dsml(*triples):
    parameters = "".join(
        f'<{DSML}parameter name="{key}" string="{is_string}">{text}</{DSML}parameter>\n'
        for key, is_string, text in triples
    )
    call = f'<{DSML}invoke name="f">\n{parameters}</{DSML}invoke>'
    return f"<{DSML}tool_calls>\n{call}\n</{DSML}tool_calls>"


def arguments_of(answer):
    return [call["function"]["arguments"] for call in answer.tool_calls]


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_with_any_tag_missing_or_repeated_is_no_call(family, name, marked):
    whole = TWO_CALLS[name]
    for tag in re.finditer("<[^<>]+>", whole):
        for damaged in ("", tag[0] * 2):
            said = whole[: tag.start()] + damaged + whole[tag.end() :]
            answer = family(name, marked).read(said, tools=TOOLS)
            assert all(call in BOTH for call in calls_of(answer)), said
            assert answer.text.strip() in said
            assert answer.text
            assert answer.tool_calls or answer.text == said


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("qwen3.5", xml(("text", "/"), ("dry_run", "true")).replace("</parameter>\n", "", 1)),
        ("qwen3.5", xml(("text", "/"), ("dry_run", "true")).replace("\n</parameter>\n", " ", 1)),
        ("qwen3.5", xml(("text", "a"), ("text", "b"))),
        ("qwen3.5", xml(("text", "a")).replace("</function>", "dry_run\n</function>")),
        *(("qwen3.5", xml(("count", text))) for text in ("abc", "1_0", "007", "NaN", '1, "x": 2')),
        ("qwen3.5", xml(("place", '{"x": [], "x": [true]}'))),
        ("qwen3", hermes('"name": "f", "parameters": {"count": 1}')),
        ("qwen3", hermes('"name": "f", "arguments": {"count": 1}, "dry_run": true')),
        ("qwen3", hermes('"name": "f", "arguments": {"count": 1, "count": 2}')),
        ("qwen3", hermes('"name": "f", "arguments": {}, "name": "clock"')),
        ("qwen3", hermes('"name": "f", "arguments": {"count": Infinity}')),
        ("qwen3", hermes('"name": "\\ud800"')),
        ("v4", dsml(("count", "false", "seven"))),
        ("v4", dsml(("count", "false", '1, "x": 2'))),
        ("v4", dsml(("text", "true", "a"), ("dry_run", "False", "true"))),
        ("v4", dsml(("text", "true", "a"), ("text", "true", "b"))),
        ("call_field", hermes('"name": 3')),
    ],
)
def test_a_malformed_call_is_content_with_its_whitespace(family, name, block):
    said = f"Wait.\n\n{block}\n\nDone."
    assert family(name).read(said, tools=TOOLS) == Answer(said)


@pytest.mark.parametrize("number", ["1.10", "0.12345678901234567890123", "1e999", "9" * 5000, "-0"])
def test_a_number_keeps_its_digits(family, number):
    wanted = f'{{"count": {number}}}'
    for name, said in (
        ("qwen3", hermes(f'"name": "f", "arguments": {wanted}')),
        ("qwen3", hermes(f'"arguments": {wanted}, "name": "f"')),
        ("qwen3.5", xml(("count", number))),
        ("v4", dsml(("count", "false", number))),
    ):
        assert arguments_of(family(name).read(said, tools=TOOLS)) == [wanted]


def test_a_format_that_gives_the_type_is_not_overruled(family):
    for name, said in (
        ("qwen3", hermes('"name": "f", "arguments": {"count": "7", "text": 7}')),
        ("v4", dsml(("count", "true", "7"), ("text", "false", "7"))),
    ):
        assert calls_of(family(name).read(said, tools=TOOLS)) == [("f", {"count": "7", "text": 7})]


INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DEFINITIONS = {"a/b": {"$ref": "#/$defs/n"}, "n": INTEGER, "loop": {"$ref": "#/$defs/loop"}}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"oneOf": [{"type": "boolean"}, INTEGER]}, "7", "7"),
        ({"allOf": [{"description": "d"}, {"$ref": "#/$defs/n"}]}, "7", "7"),
        ({"allOf": [{"type": ["string", "number"]}, STRING]}, "7", '"7"'),
        ({"$ref": "#/$defs/a~1b"}, " 7 ", "7"),
        ({"$ref": "#/$defs/loop"}, "7", '"7"'),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, '{"x":1.0}', '{"x":1.0}'),
        ({"enum": [1, 2]}, "2", "2"),
        ({"enum": ["1", 2]}, "1", '"1"'),
        ({"enum": ["1", 2]}, "2", "2"),
        ({"const": False}, "False", "false"),
        ({"items": INTEGER}, "[1]", "[1]"),
        ({"type": ["string", "integer"]}, "007", '"007"'),
        ({"type": ["string", "integer"]}, "1.5", '"1.5"'),
        ({"type": ["string", "null"]}, "None", "null"),
        (STRING | {"nullable": True}, "null", "null"),
        (INTEGER, "3.7", "3.7"),
        *((STRING, text, json.dumps(text)) for text in ("null", "True", '"a"', "", "\n {} \n")),
        (STRING, 'print("</parameter></function>")', '"print(\\"</parameter></function>\\")"'),
        (STRING, f"a{START}<think>b", f'"a{START}<think>b"'),
        ({}, "7", '"7"'),
    ],
)
def test_the_schema_gives_the_type_of_plain_text(family, schema, text, expected):
    own = {"properties": {"x": schema}}
    for parameters in (own, {"allOf": [own]}, {"additionalProperties": schema}):
        parameters = parameters | {"type": "object", "$defs": DEFINITIONS}
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
        answer = family("qwen3.5").read(xml(("x", text)), tools=tools)
        assert arguments_of(answer) == [f'{{"x": {expected}}}']


def test_a_schema_with_too_many_paths_to_follow_gives_no_call(family):
    doubling = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    parameters = {"properties": {"x": {"$ref": "#/$defs/0"}}, "$defs": doubling}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    assert family("qwen3.5").read(xml(("x", "7")), tools=tools) == Answer(xml(("x", "7")))


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_calls_in_the_reasoning_count_only_if_the_turn_ends_with_them(family, name, marked):
    def read(said, **more):
        arguments = {"opened": True, "thinking": True}
        answer = family(name, marked).read(
            said, tools=TOOLS, chat_template_kwargs=arguments, **more
        )
        return answer.reasoning, answer.text, calls_of(answer)

    thought = f"hm\n\n{TWO_CALLS[name]}"
    assert read(thought) == read(f"{thought}\n</think>\n\n") == ("hm", "", BOTH)
    assert read(thought, cut_off=True) == (thought, "", [])
    assert read(f"{thought}\n</think>\n\nNo.") == (thought, "No.", [])
    assert read(f"{thought}\nor not") == (f"{thought}\nor not", "", [])
    assert read(f"{thought}</think>{TWO_CALLS[name]}") == (thought, "", BOTH)


def test_a_closing_tag_may_be_the_token_that_ends_the_turn(family):
    tested = family("qwen3")
    *ids, closing = tested.tokenizer.encode(hermes('"name": "clock"'))
    form = tested.encode(tools=[CLOCK])[1]
    assert calls_of(streamed(tested.tokenizer, ids, form=form, end_token=closing)) == BOTH[1:]


def test_a_released_plugins_call_field_still_reads_calls(family):
    assert calls_of(family("call_field").read(TWO_CALLS["qwen3"], tools=TOOLS)) == BOTH


NEXT = "<|end|><|start|>assistant"
THOUGHT = f"<|channel|>analysis<|message|>hm{NEXT}"
TO_CLOCK = " to=functions.clock<|channel|>commentary json<|message|>"


@pytest.mark.parametrize("marked", MARKINGS)
@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (f"{THOUGHT * 2}<|channel|>final <|constrain|>json<|message|>so", ("hm\nhm", "so", [])),
        (
            f"{THOUGHT}<|channel|>commentary<|message|>So.{NEXT}{TO_CLOCK}{{}}",
            ("hm", "So.", BOTH[1:]),
        ),
        (f"{TO_CLOCK}{{}}<|call|>", ("", "", BOTH[1:])),
        (f"{TO_CLOCK}{{", ("", f"{TO_CLOCK}{{", [])),
        ("no header", ("", "no header", [])),
    ],
)
def test_channels(family, marked, said, expected):
    answer = family("harmony", marked).read(said, tools=[CLOCK])
    assert (answer.reasoning, answer.text, calls_of(answer)) == expected


PIECES = sorted({*re.findall("<[^<>]+>", "".join(TWO_CALLS.values()) + THOUGHT + TO_CLOCK)})
PIECES += ["<think>", "</think>", END, *'\n <"{}7é', '{"name": "f"}', TO_CLOCK, *TWO_CALLS.values()]


@pytest.mark.parametrize("name", [*FORMATS, "harmony"])
@given(pieces=st.lists(st.sampled_from(PIECES), max_size=12), opened=st.booleans())
def test_any_answer_reads_the_same_in_one_piece_as_token_by_token(family, name, pieces, opened):
    tested, said = family(name, "text"), "".join(pieces).replace(END, "")
    fields = {"tools": TOOLS, "chat_template_kwargs": {"opened": opened, "thinking": opened}}
    stream = TextStream(tested.tokenizer, [], [], tested.encode(**fields)[1])
    stream._pass_on(said, final=True, end_token=END)
    whole, by_token = stream.take(), tested.read(said, **fields)
    assert (whole.reasoning, whole.text) == (by_token.reasoning, by_token.text)
    assert calls_of(whole) == calls_of(by_token)
