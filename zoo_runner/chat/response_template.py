"""Read tool calls by a `ChatFormat.call_field`, for the plugins that have no patterns."""

import json
from collections.abc import Sequence
from typing import Any

from zoo_core.plugin.chat import ChatFormat
from zoo_runner.chat.strict import Json


def read_by_response_template(
    block: str, chat_format: ChatFormat, tools: Sequence[Json]
) -> list[tuple[str, str]]:
    """Each call's name, and its arguments as JSON."""
    from transformers.utils.chat_parsing import parse_response

    field = {**chat_format.call_field, "repeats": True}
    template = {"start_anchor": "\0", "fields": {"calls": field}}
    try:
        typed: list[Any] = [_with_plain_types(tool["function"]) for tool in tools]
        found = parse_response(block, template, prefix="", tools=typed).get("calls", [])
        functions = [call["function"] for call in found]
        # JSON can spell half of a character, which `encode` refuses.
        return [
            (f["name"].encode().decode(), json.dumps(f.get("arguments", {}), ensure_ascii=False))
            for f in functions
        ]
    except (LookupError, TypeError, AttributeError):
        return []


def _with_plain_types(function: Json) -> Json:
    """transformers casts an argument to its schema's type, but follows no `$ref` to find it."""
    parameters = function.get("parameters", {})

    def followed(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if isinstance(choices := schema.get("anyOf"), list):
            return schema | {"anyOf": [followed(choice) for choice in choices]}
        section, _, name = str(schema.get("$ref")).removeprefix("#/").partition("/")
        definitions = parameters.get(section)
        return definitions.get(name, schema) if isinstance(definitions, dict) else schema

    properties = parameters.get("properties")
    if not isinstance(properties, dict):
        return function
    return function | {
        "parameters": {"properties": {k: followed(v) for k, v in properties.items()}}
    }
