"""The chats of DeepSeek V3, R1 and V3.1, whose checkpoints have templates of their own."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from zoo_core.plugin import ChatFormat
from zoo_deepseek_v3_2.dsml import Json

CALLS, END_CALLS, CALL, END_CALL, SEP = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_FENCED = f"{CALL}function{SEP}{{name}}\n```json\n{{arguments}}\n```{END_CALL}"
_BARE = f"{CALL}{{name}}{SEP}{{arguments}}{END_CALL}"  # V3.1's
_LISTS_TOOLS = re.compile(r"\bin tools\b")
_DROPS_CALLS_BESIDE_TEXT = "'assistant' and message['content'] is none"  # V3's first template


def _adapt(
    call: str, keeps_text: bool, messages: Sequence[Json], tools: Sequence[Json] | None
) -> Sequence[Json]:
    """The published templates leave the tools out, and take a call's arguments as text."""
    turns: list[dict[str, Any]] = [dict(message) for message in messages]
    for turn in (turn for turn in turns if turn.get("tool_calls")):
        for function in (made["function"] for made in turn["tool_calls"]):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        turn["content"] = turn["content"] if keeps_text else None
    if tools:
        schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = CALLS + call.format(name="NAME", arguments='{"KEY": "VALUE"}') + END_CALLS
        text = f"## Tools\n\nYou can call these functions:\n{schemas}\n\nCall them so:\n{example}"
        if turns[0]["role"] == "system":
            text = f"{turns.pop(0)['content']}\n\n{text}"
        turns.insert(0, {"role": "system", "content": text})
    return turns


def _formats(name: str, call: str) -> list[ChatFormat]:
    """For a template that lists the tools itself, for V3's first, and for any other."""

    def fits(template: str, config: Json) -> bool:
        fenced = "```json" in template or not template
        return config.get("model_type") == "deepseek_v3" and fenced == (call == _FENCED)

    usual = ChatFormat(
        name=name,
        reasoning_tags=("<think>", "</think>"),
        call_tags=(CALLS, END_CALLS),
        call_patterns=[call.format(name=r"(?P<name>[^<>\n]+)", arguments="(?P<arguments>.*?)")],
        other_tags=[CALL, END_CALL, SEP],
        adapt=partial(_adapt, call, True),
        fits=fits,
    )
    return [
        replace(usual, adapt=None, fits=lambda t, c: fits(t, c) and bool(_LISTS_TOOLS.search(t))),
        replace(
            usual,
            adapt=partial(_adapt, call, False),
            fits=lambda t, c: fits(t, c) and _DROPS_CALLS_BESIDE_TEXT in t,
        ),
        usual,
    ]


VARIANTS = [*_formats("deepseek_v31", _BARE), *_formats("deepseek_v3", _FENCED)]
FORMAT = VARIANTS[-1]
