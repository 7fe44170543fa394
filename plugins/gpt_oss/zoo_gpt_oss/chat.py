"""Harmony, gpt-oss's format. An answer is a series of messages, each with a header."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from zoo_core.plugin import Channels, ChatFormat

Json = Mapping[str, Any]


def _channel_of(header: str) -> Literal["reasoning", "content", "call"]:
    if " to=" in header:
        return "call"
    return "reasoning" if "<|channel|>analysis" in header else "content"


def _adapt(messages: Sequence[Json], tools: Sequence[Json] | None) -> Sequence[Json]:
    """The template takes one system turn, at the start, and needs each tool's description."""
    for tool in tools or ():
        tool["function"].setdefault("description", "")
    system = [message["content"] for message in messages if message["role"] == "system"]
    first = [{"role": "system", "content": "\n\n".join(system)}] if system else []
    return [*first, *_one_call_a_turn([m for m in messages if m["role"] != "system"])]


def _one_call_a_turn(messages: Sequence[Json]) -> Iterator[Json]:
    """The template writes only a turn's first call, and names a result after the latest call.

    Beside a call it takes either text or reasoning, so the two are joined.
    """
    waiting: list[Json] = []
    thinking = ""

    def turn_of(call: Json) -> Json:
        nonlocal thinking
        waiting.remove(call)
        turn = {"role": "assistant", "content": "", "thinking": thinking, "tool_calls": [call]}
        thinking = ""
        return turn

    for message in messages:
        if message["role"] == "tool" and waiting:
            named = (call for call in waiting if call.get("id") == message.get("tool_call_id"))
            yield turn_of(next(named, waiting[0]))
        else:
            yield from map(turn_of, [*waiting])
        if calls := message.get("tool_calls"):
            waiting += calls
            texts = message.get("reasoning_content"), message["content"]
            thinking = "\n".join(filter(None, texts))
        else:
            yield message
    yield from map(turn_of, [*waiting])


FORMAT = ChatFormat(
    name="openai",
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
    adapt=_adapt,
)
