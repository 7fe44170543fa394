"""Reading reasoning and tool calls out of an answer."""

import pytest
from support.chats import (
    START,
)
from support.families import ARGUMENTS, FORMATS, MARKINGS, TOOLS, TWO_CALLS, calls_of

from zoo_runner.chat.answer import Answer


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
