"""DSML, the markup of DeepSeek's tool calls, and what else V3.2's chats share with V4's."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zoo_core.plugin import ChatFormat

Json = Mapping[str, Any]

BOS, EOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
DSML = "\uff5cDSML\uff5c"  # the token that starts each tag of a tool call
_NAME = r'[^"<>\n]+'


def chat_format(
    name: str, call_tags: tuple[str, str], result_tags: Sequence[str], render: Callable[..., str]
) -> ChatFormat:
    return ChatFormat(
        name=name,
        reasoning_tags=("<think>", "</think>"),
        call_tags=call_tags,
        call_patterns=[f'<{DSML}invoke name="(?P<name>{_NAME})">(?P<arguments>.*?)</{DSML}invoke>'],
        argument_patterns=[
            f'<{DSML}parameter name="(?P<key>{_NAME})" string="{is_string}">'
            f"(?P<{group}>(?:(?!{DSML}).)*?)</{DSML}parameter>"
            for is_string, group in (("true", "string"), ("false", "json"))
        ],
        other_tags=[BOS, EOS, USER, ASSISTANT, DSML, *result_tags],
        render=render,
    )


def with_tools(messages: Sequence[Json], tools: Sequence[Json] | None, text: str) -> Sequence[Json]:
    """The turns to write. The first is a system turn that ends in `text`, if there are tools."""
    if messages[-1]["role"] not in ("user", "tool"):
        raise ValueError("a DeepSeek chat must end with a user's turn or a tool's result")
    if tools:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        schemas = "\n".join(_json(tool["function"]) for tool in tools)
        system = f"{messages[0]['content']}\n\n{text.format(schemas=schemas)}"
        messages = [{"role": "system", "content": system}, *messages[1:]]
    return messages


def write_calls(message: Json, tags: tuple[str, str]) -> str:
    invocations = [
        f'<{DSML}invoke name="{call["function"]["name"]}">\n'
        + "\n".join(_parameter(*pair) for pair in call["function"]["arguments"].items())
        + f"\n</{DSML}invoke>"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join([f"\n\n{tags[0]}", *invocations, tags[1]]) if invocations else ""


def _parameter(name: str, value: object) -> str:
    is_text, text = ("true", value) if isinstance(value, str) else ("false", _json(value))
    return f'<{DSML}parameter name="{name}" string="{is_text}">{text}</{DSML}parameter>'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
