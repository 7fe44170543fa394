"""Write the grammar of a whole answer, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from pydantic_core import from_json

from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.answer import AnswerForm, tags_of
from zoo_runner.chat.constraints import Constraint
from zoo_runner.chat.strict import Json

# Given free whitespace, a model can write nothing else for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS = {"additionalProperties": False}


class GrammarSource(NamedTuple):
    lark: str
    constraint: Constraint
    """If it is a regular expression or a grammar, `lark` calls it `@content`."""


def grammar_source(form: AnswerForm, controls: Mapping[str, int]) -> GrammarSource | None:
    """None if the answer is free. `controls` has each control token's id."""
    constraint = Constraint("tools", "json", "") if form.must_call else form.constraint
    if constraint is None:
        return None
    own = form.format
    rules = {"start": "body", "TEXT": "/(?s:.*)/"}
    if own.reasoning_tags:
        opening, closing = own.reasoning_tags
        if closing.startswith(tuple(controls)):
            rules["thought"] = f"TEXT {_literal(closing, controls)}"
        else:
            rules[f"thought[suffix={json.dumps(closing)}]"] = "TEXT"
        rest = "thought" if own.channels else r"thought /\n{0,2}/"
        opened = rest if form.starts_in_reasoning else f"({_literal(opening, controls)} {rest})?"
        rules["start"] = f"{opened} body"
    header = _literal(own.channels.content_header, controls) if own.channels else ""
    if form.must_call:
        rules["call"] = " | ".join(_call(tool["function"]) for tool in form.tools)
        rules["body"] = header + (r' call ("\n" call)*' if form.several_calls else " call")
    else:
        rules["body"] = f"{header} {_content(constraint)}"
        if own.call_tags:  # the model may call tools instead, in its own format
            tags = "\0".join(tags_of(own))
            free = " | ".join(
                ["/(?s:.+)/", *(f"<[{i}]>" for t, i in controls.items() if t in tags)]
            )
            rules["body"] += rf" | /\n{{0,2}}/ {_literal(own.call_tags[0], controls)} ({free})*"
    return GrammarSource("\n".join(f"{name}: {rule}" for name, rule in rules.items()), constraint)


def _content(constraint: Constraint) -> str:
    if constraint.kind in ("regex", "grammar"):
        return "@content"
    try:
        value = from_json(constraint.text)
    except ValueError as error:
        raise ArgumentError(f"{constraint.field}: {error}", constraint.field) from error
    if constraint.kind == "choice":
        return f"({' | '.join(map(_text, value))})"
    if not isinstance(value, dict):
        raise ArgumentError(f"{constraint.field}: a schema must be an object", constraint.field)
    return _json(value)


def _literal(tag: str, controls: Mapping[str, int]) -> str:
    """The tag, with each control token in it as that token."""
    tokens = sorted((text for text in controls if text in tag), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, tokens))})", tag) if tokens else [tag]
    return " ".join(f"<[{controls[p]}]>" if p in tokens else _text(p) for p in parts if p)


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _json(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING})


def _call(function: Json) -> str:
    """A forced call is one line of JSON, whatever the model's own format is."""
    start = f'{{"name": {_text(function["name"])}, "arguments": '
    schema = (function.get("parameters") or _NO_PARAMETERS) | {"type": "object"}
    return f'{_text(start)} {_json(schema)} "}}"'
