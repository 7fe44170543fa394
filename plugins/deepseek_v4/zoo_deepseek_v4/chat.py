"""DeepSeek V4's chats. Its checkpoints have no template, so this follows encoding_dsv4.py."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from zoo_core.plugin import ChatFormat

Json = Mapping[str, Any]

BOS, EOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
DSML = "\uff5cDSML\uff5c"  # the token that starts each tag of a tool call
CALLS, END_CALLS = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
# The model was trained on these very words.
MOST_EFFORT = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
TOOLS = f"""## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "{CALLS}" block like the following:

{CALLS}
<{DSML}invoke name="$TOOL_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$TOOL_NAME2">
...
</{DSML}invoke>
{END_CALLS}

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{{schemas}}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


def render(
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    /,
    thinking: bool | None = None,
    enable_thinking: bool = False,
    drop_thinking: bool = True,
    reasoning_effort: str | None = None,
    **_: object,
) -> str:
    """Earlier answers keep their reasoning only if there are tools, or without `drop_thinking`."""
    thinking = enable_thinking if thinking is None else thinking
    if messages[-1]["role"] not in ("user", "tool"):
        raise ValueError("a DeepSeek chat must end with a user's turn or a tool's result")
    if tools:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        schemas = "\n".join(_json(tool["function"]) for tool in tools)
        system = f"{messages[0]['content']}\n\n{TOOLS.format(schemas=schemas)}"
        messages = [{"role": "system", "content": system}, *messages[1:]]
    keeps_reasoning = thinking and (bool(tools) or not drop_thinking)
    prompt = BOS + MOST_EFFORT if thinking and reasoning_effort in ("max", "xhigh") else BOS
    calls: Sequence[Json] = ()
    # There is no tool's turn: results and users' messages in a row make one user's turn.
    turns = [(role, list(run)) for role, run in groupby(messages, _speaker)]
    for number, (role, run) in enumerate(turns):
        if role == "user":
            prompt += USER + "\n\n".join(_user_parts(run, calls))
            if number + 1 == len(turns):
                prompt += ASSISTANT + ("<think>" if thinking else "</think>")
            elif turns[number + 1][0] == "assistant":
                prompt += ASSISTANT + ("<think>" if keeps_reasoning else "</think>")
        elif role == "system":
            prompt += "".join(message["content"] for message in run)
        else:
            for message in run:
                if keeps_reasoning:
                    prompt += message.get("reasoning_content", "") + "</think>"
                prompt += message["content"] + _calls(message) + EOS
                calls = message.get("tool_calls", calls)
    return prompt


def _speaker(message: Json) -> str:
    return "user" if message["role"] == "tool" else str(message["role"])


def _user_parts(messages: list[Json], calls: Sequence[Json]) -> list[str]:
    """The results go in the order of their calls, since nothing else says which is which."""
    order = {call["id"]: number for number, call in enumerate(calls) if call.get("id")}
    results = [message for message in messages if message["role"] == "tool"]
    results.sort(key=lambda result: order.get(result.get("tool_call_id"), 0))
    tagged = (f"<tool_result>{result['content']}</tool_result>" for result in results)
    return [next(tagged) if m["role"] == "tool" else m["content"] for m in messages]


def _calls(message: Json) -> str:
    invocations = [
        f'<{DSML}invoke name="{call["function"]["name"]}">\n'
        + "\n".join(_parameter(*pair) for pair in call["function"]["arguments"].items())
        + f"\n</{DSML}invoke>"
        for call in message.get("tool_calls", ())
    ]
    return "\n".join([f"\n\n{CALLS}", *invocations, END_CALLS]) if invocations else ""


def _parameter(name: str, value: object) -> str:
    is_text, text = ("true", value) if isinstance(value, str) else ("false", _json(value))
    return f'<{DSML}parameter name="{name}" string="{is_text}">{text}</{DSML}parameter>'


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


FORMAT = ChatFormat(
    reasoning_tags=("<think>", "</think>"),
    call_tags=(CALLS, END_CALLS),
    call_field={
        "open_pattern": f'<{DSML}invoke name="(?P<name>[^"]+)">',
        "close": f"</{DSML}invoke>",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": f'<{DSML}parameter name="(?P<key>[^"]+)" string="(?P<text>true|false)">'
            f"(?P<value>.*?)</{DSML}parameter>",
            "value_parser_by": {"group": "text", "parsers": {"false": {"name": "json"}}},
        },
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
    other_tags=[BOS, EOS, USER, ASSISTANT, DSML, "<tool_result>", "</tool_result>"],
    render=render,
)
