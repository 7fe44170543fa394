"""Formats of other shapes than Qwen's and DSML's, written with only the public interface."""

import json

from zoo_core.plugin import Channels, ChatFormat

THINK = ("<think>", "</think>")

_GLM_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_GLM_TEXT = f"(?:(?!{'|'.join(_GLM_TAGS)}).)*"
GLM = ChatFormat(
    reasoning_tags=THINK,
    call_tags=("<tool_call>", "</tool_call>"),
    call_patterns=[r"(?P<name>[^<>\s]+)(?P<arguments>.*)"],
    argument_patterns=[
        rf"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>{_GLM_TEXT})</arg_value>"
    ],
    other_tags=_GLM_TAGS,
)

CALLS, END_CALLS, CALL, END_CALL, SEP = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def _with_arguments_as_text(messages, tools):
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return messages


R1 = ChatFormat(
    reasoning_tags=THINK,
    call_tags=(CALLS, END_CALLS),
    call_patterns=[
        rf"{CALL}function{SEP}(?P<name>[^<>\n]+)\n```json\n(?P<arguments>.*?)\n```{END_CALL}"
    ],
    other_tags=[CALL, END_CALL, SEP],
    adapt=_with_arguments_as_text,
)


def _channel_of(header):
    if " to=" in header:
        return "call"
    return "reasoning" if "<|channel|>analysis" in header else "content"


HARMONY = ChatFormat(
    reasoning_tags=("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    call_tags=("<|channel|>commentary to=", "<|call|>"),
    call_patterns=[r".*?to=functions\.(?P<name>[^<\s]+).*?<\|message\|>(?P<arguments>.*)"],
    channels=Channels(
        body_tag="<|message|>",
        end_tag="<|end|>",
        channel_of=_channel_of,
        content_header="<|channel|>final<|message|>",
    ),
    other_tags=["<|constrain|>"],
)

# What zoo-qwen3 had at 3ff4247.
RESPONSE_TEMPLATE = ChatFormat(
    reasoning_tags=THINK,
    call_tags=("<tool_call>", "</tool_call>"),
    call_field={"content": "json", "transform": {"function": "{content}"}},
)

TOKENS = {
    "glm": [*THINK, *GLM.call_tags, *_GLM_TAGS],
    "r1": [*THINK, CALLS, END_CALLS, CALL, END_CALL, SEP],
    "harmony": [
        f"<|{name}|>" for name in ("channel", "message", "start", "end", "call", "constrain")
    ],
}
