"""Read a block of tool calls. All of it is read, just as it was written, or it holds no call."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from zoo_core.plugin.chat import ChatFormat
from zoo_runner.chat.argument_types import ArgumentTypes, json_type
from zoo_runner.chat.response_template import read_by_response_template
from zoo_runner.chat.strict import Json

_NAME = r'\s*"name"\s*:\s*(?P<name>"(?:[^"\\]|\\.)+")\s*'
_ARGUMENTS = r'\s*"arguments"\s*:(?P<arguments>.*)'
_JSON_CALLS = (rf"\{{{_NAME}(?:,{_ARGUMENTS})?\}}", rf"\{{{_ARGUMENTS},{_NAME}\}}")
_SPACE = re.compile(r"\s*")
# Templates write earlier calls' values with Python's `str`, so models write these too.
_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object. Its numbers keep the model's own digits."""


def read_calls(block: str, chat_format: ChatFormat, tools: Sequence[Json]) -> list[Call]:
    """There are none if any part of the block is malformed."""
    try:
        if chat_format.call_field:
            calls = [Call(*c) for c in read_by_response_template(block, chat_format, tools)]
        elif chat_format.call_patterns:
            found = _matches(chat_format.call_patterns, block)
            calls = [_call(groups, chat_format, tools) for groups in found]
        else:
            calls = [
                Call(_parsed(groups["name"]), groups.get("arguments", "{}").strip())
                for groups in _matches(_JSON_CALLS, block)
            ]
        return calls if all(isinstance(_parsed(c.arguments), dict) for c in calls) else []
    except (ValueError, RecursionError):
        return []


def _matches(patterns: Sequence[str], text: str) -> Iterator[dict[str, str]]:
    """The groups of each match. Only whitespace may stand between them."""
    compiled, at = [re.compile(pattern, re.DOTALL) for pattern in patterns], 0
    while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
        found = next(filter(None, (pattern.match(text, at) for pattern in compiled)), None)
        if not found or found.end() == at:
            raise ValueError(f"nothing matches at {at}")
        at = found.end()
        yield {name: group for name, group in found.groupdict().items() if group is not None}


def _call(groups: dict[str, str], chat_format: ChatFormat, tools: Sequence[Json]) -> Call:
    name, arguments = groups["name"], groups.get("arguments", "")
    if not chat_format.argument_patterns:
        return Call(name, arguments.strip() or "{}")
    functions = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    types = ArgumentTypes(next((function.get("parameters") for function in functions), None))
    members = [
        f"{_quoted(argument['key'])}: {_value(argument, types)}"
        for argument in _matches(chat_format.argument_patterns, arguments)
    ]
    return Call(name, f"{{{', '.join(members)}}}")


def _value(argument: dict[str, str], types: ArgumentTypes) -> str:
    """As JSON."""
    if "string" in argument:
        return _quoted(argument["string"])
    if "json" in argument:
        _parsed(argument["json"])  # by itself, or it could bring in further arguments
        return argument["json"].strip()
    text = argument["value"]
    allowed = types.of(argument["key"], text)
    literal = _PYTHON_CONSTANTS.get(text.strip(), text.strip())
    if allowed and "string" not in allowed:
        _parsed(literal)
        return literal
    try:
        is_literal = json_type(_parsed(literal)) in (allowed or set()) - {"string"}
    except (ValueError, RecursionError):
        is_literal = False
    return literal if is_literal else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _parsed(text: str) -> Any:
    """Refuses a repeated key, NaN and half of a character. Numbers keep only their type."""
    value = json.loads(
        text,
        object_pairs_hook=_with_unique_keys,
        parse_int=lambda _: 0,
        parse_float=lambda _: 0.5,
    )
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    return value


def _with_unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    if len(members := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return members
