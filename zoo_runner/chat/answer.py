"""Sort an answer's text, as it arrives, into reasoning, content and tool calls."""

import json
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from zoo_runner.chat.messages import Json

ARGUMENTS = ', "arguments": '
"""A forced call is a line of JSON: `{"name": NAME`, this, the arguments, and `}`."""
_FIRST_MARK = 0xD800


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    """What an answer may hold. The default is plain text that continues its prompt."""

    reasoning_tags: tuple[str, str] | None = None
    starts_in_reasoning: bool = False
    call_tags: tuple[str, str] | None = None
    call_field: Mapping[str, Any] = field(default_factory=dict)
    other_tags: Sequence[str] = ()
    tools: Sequence[Json] = ()
    must_call: bool = False
    several_calls: bool = True
    schema: Json | None = None
    """The JSON schema that the content is held to."""
    continues_prompt: bool = True

    @property
    def tags(self) -> list[str]:
        return [*(self.reasoning_tags or ()), *(self.call_tags or ()), *self.other_tags]


@dataclass
class Answer:
    """An answer, or what it gained in a step."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)

    def extend(self, later: "Answer") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls


class Marks:
    """One character for each token that matters as a token, to tell it from the same letters.

    The characters are lone surrogates, which no decoded text holds.
    """

    def __init__(self, shown: Mapping[int, str], hidden: Mapping[int, str]) -> None:
        """Both give tokens' texts by id. The `hidden` ones are left out of the output."""
        tokens = {**hidden, **shown}
        self.of_token = {token: chr(_FIRST_MARK + n) for n, token in enumerate(tokens)}
        self._of_text = {tokens[token]: mark for token, mark in self.of_token.items()}
        self._output = {ord(mark): shown.get(token, "") for token, mark in self.of_token.items()}

    def mark(self, text: str) -> str:
        for spelling in sorted(self._of_text, key=len, reverse=True):
            text = text.replace(spelling, self._of_text[spelling])
        return text

    def unmark(self, text: str) -> str:
        return text.translate(self._output)


def overlap(text: str, wanted: Iterable[str]) -> int:
    """How many characters at the end of `text` may be the start of one of `wanted`."""
    starts = (one[:n] for one in wanted for n in range(min(len(one), len(text) + 1)))
    return max((len(start) for start in starts if text.endswith(start)), default=0)


class AnswerParser:
    """Each state is a method. It reads what it can of `_held`, and returns the next state if any.

    Whitespace around reasoning and calls belongs to the format, and is dropped.
    """

    def __init__(self, form: AnswerForm, marks: Marks) -> None:
        self.calls = 0
        self._form, self._marks = form, marks
        self._think, self._end_think = map(marks.mark, form.reasoning_tags or ("", ""))
        self._call, self._end_call = map(marks.mark, form.call_tags or ("", ""))
        self._held, self._after_tag, self._final = "", form.starts_in_reasoning, False
        self._gained = Answer()
        self._body: _State = self._forced_call if form.must_call else self._content
        self._state: _State = self._body
        if form.reasoning_tags:
            self._state = self._reasoning if form.starts_in_reasoning else self._start

    def feed(self, marked_text: str, *, final: bool) -> None:
        self._held, self._final = self._held + marked_text, final
        while following := self._state():
            self._state = following

    def take(self) -> Answer:
        """What has become certain since the last call."""
        gained, self._gained = self._gained, Answer()
        return gained

    def _start(self) -> "_State | None":
        text = self._held.lstrip()
        if text.startswith(self._think):
            self._held, self._after_tag = text.removeprefix(self._think), True
            return self._reasoning
        return None if self._think.startswith(text) and not self._final else self._body

    def _reasoning(self) -> "_State | None":
        text, closed = self._until(self._end_think)
        self._gained.reasoning += text
        return self._body if closed else None

    def _content(self) -> "_State | None":
        text, opened = self._until(self._call)
        self._gained.text += text
        return self._call_block if opened else None

    def _until(self, tag: str) -> tuple[str, bool]:
        """The text that is certainly before the tag, and whether the tag has come."""
        if self._after_tag:
            self._held = self._held.lstrip("\n")
            self._after_tag = not self._held
        if tag and tag in self._held:
            text, _, self._held = self._held.partition(tag)
            self._after_tag = True
            return self._marks.unmark(text.rstrip()), True
        text = self._held
        if tag and not self._final:
            text = text[: len(text) - overlap(text, [tag])].rstrip()
        self._held = self._held[len(text) :]
        return self._marks.unmark(text), False

    def _call_block(self) -> "_State | None":
        block, closed, rest = self._held.partition(self._end_call)
        if not closed and not self._final:
            return None
        calls = _read_calls(self._marks.unmark(block), self._form) if closed else []
        for name, arguments in calls:
            self._add_call(name, arguments)
        if not calls:  # cut off or malformed, so the client gets it as it was written
            self._gained.text += self._marks.unmark(self._call + block + closed)
        self._held = rest
        return self._content

    def _forced_call(self) -> "_State | None":
        line, ended, rest = self._held.lstrip("\n").partition("\n")
        if not line or not (ended or self._final):
            return None
        self._held, line = rest, self._marks.unmark(line)
        try:
            self._add_call(json.loads(line)["name"], line.partition(ARGUMENTS)[2][:-1])
        except (ValueError, RecursionError):  # cut off
            self._gained.text += line
        return self._forced_call

    def _add_call(self, name: str, arguments: str) -> None:
        if self._form.several_calls or not self.calls:
            self.calls += 1
            call = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            function = {"name": name, "arguments": arguments}
            self._gained.tool_calls.append({**call, "function": function})


_State = Callable[[], "_State | None"]


def _read_calls(block: str, form: AnswerForm) -> list[tuple[str, str]]:
    """Each call's name, and its arguments as JSON. There are none if the block is malformed."""
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "\0", "fields": {"calls": {**form.call_field, "repeats": True}}}
    tools: list[Any] = [_with_plain_types(tool["function"]) for tool in form.tools]
    try:
        found = parse_response(block, template, prefix="", tools=tools).get("calls", [])
        calls = [(c["function"]["name"], c["function"].get("arguments", {})) for c in found]
        if all(isinstance(name, str) and isinstance(given, dict) for name, given in calls):
            texts = [
                (n, json.dumps(given, ensure_ascii=False, allow_nan=False)) for n, given in calls
            ]
            "".join(map("".join, texts)).encode()  # JSON can spell half of a character
            return texts
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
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
