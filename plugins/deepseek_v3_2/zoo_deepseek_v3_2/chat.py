"""DeepSeek V3.2's chats. Its checkpoints have no template, so this follows encoding_dsv32.py."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from zoo_core.plugin import ChatFormat

Json = Mapping[str, Any]

BOS, EOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<\uff5cAssistant\uff5c>"
DSML = "\uff5cDSML\uff5c"  # the token that starts each tag of a tool call
CALLS, END_CALLS = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
RESULT_TAGS = ("<function_results>", "</function_results>", "<result>", "</result>")
# The model was trained on these very words.
TOOLS = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{CALLS}" block like the following as part of your reply \
to the user:
{CALLS}
<{DSML}invoke name="$FUNCTION_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$FUNCTION_NAME2">
...
</{DSML}invoke>
{END_CALLS}

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

{CALLS}
...
{END_CALLS}

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{{schemas}}
</functions>
"""


def render(
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    /,
    thinking: bool | None = None,
    enable_thinking: bool = False,
    **_: object,
) -> str:
    """Only the turns from the last user's on keep their reasoning."""
    thinking = enable_thinking if thinking is None else thinking
    if messages[-1]["role"] not in ("user", "tool"):
        raise ValueError("a DeepSeek chat must end with a user's turn or a tool's result")
    if tools:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        schemas = "\n".join(_json(tool["function"]) for tool in tools)
        system = f"{messages[0]['content']}\n\n{TOOLS.format(schemas=schemas)}"
        messages = [{"role": "system", "content": system}, *messages[1:]]
    last_user = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=-1)
    prompt, answer_is_open, results_due = BOS, False, 0
    for number, message in enumerate(messages):
        role, content = message["role"], message["content"]
        reasons = thinking and number >= last_user
        opening = "<think>" if reasons else "</think>"
        if role == "system":
            if answer_is_open:
                raise ValueError("a system turn cannot stand between a question and its answer")
            prompt += content
        elif role == "user":
            prompt += USER + content + ASSISTANT + opening
        elif role == "assistant":
            if reasons:
                prompt += message.get("reasoning_content", "") + "</think>"
            prompt += content + _calls(message) + EOS
        else:
            if not results_due:
                raise ValueError("a tool's result must follow the assistant's call")
            if messages[number - 1]["role"] != "tool":
                prompt += "\n\n<function_results>"
            prompt += f"\n<result>{content}</result>"
            if results_due == 1:
                prompt += f"\n</function_results>\n\n{opening}"
        results_due = results_due - 1 if role == "tool" else len(message.get("tool_calls", ()))
        answer_is_open = role in ("user", "tool")
    if results_due:
        raise ValueError("every tool call of the last answer needs its result")
    return prompt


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
    other_tags=[BOS, EOS, USER, ASSISTANT, DSML, *RESULT_TAGS],
    render=render,
)
