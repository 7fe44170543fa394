"""Hold an answer to a JSON schema, or to a call of a tool, with llguidance."""

import copy
import json
import re
from collections.abc import Collection, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from zoo_core.errors import ZooError
from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.answer import ARGUMENTS, AnswerForm
from zoo_runner.chat.messages import Json
from zoo_runner.checkpoint.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Given free whitespace, a model can write nothing else for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_END = "<|no end token|>"
_NO_PARAMETERS = {"additionalProperties": False}


class Grammar:
    """One answer's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher

    @property
    def finished(self) -> bool:
        return self._matcher.is_stopped()

    def allowed(self, candidates: int) -> np.ndarray:
        """[candidates], bool: the tokens that may come next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=candidates, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ZooError(f"the answer cannot follow its schema: {_reason(self._matcher)}")


class GrammarCompiler:
    def __init__(
        self,
        tokenizer: Tokenizer,
        controls: Sequence[str],
        end_tokens: Collection[int],
        candidates: int,
    ) -> None:
        """Reading a large vocabulary takes a second or two, so make just one."""
        backend = copy.copy(tokenizer.backend)
        backend.add_special_tokens(list(controls))  # a grammar's free text holds none of these
        self._ids = {text: backend.token_to_id(text) for text in controls}
        ends = [token for token in sorted(end_tokens) if token < candidates]
        if not ends:  # llguidance needs one. This one lies past the candidates, so is never chosen.
            backend.add_special_tokens([_NO_END])
            ends = [backend.token_to_id(_NO_END)]
        try:
            self._tokenizer = _llguidance().LLTokenizer(backend.to_str(), eos_token=ends)
        except ValueError as error:
            raise ZooError(f"llguidance cannot hold this tokenizer to a schema: {error}") from error

    def compile(self, form: AnswerForm) -> Grammar:
        matcher = _llguidance().LLMatcher(self._tokenizer, self._lark(form), log_level=0)
        if matcher.is_error():
            name = "tools" if form.must_call else "response_format"
            raise ArgumentError(f"{name}: the schema cannot be used: {_reason(matcher)}", name)
        return Grammar(matcher)

    def _lark(self, form: AnswerForm) -> str:
        rules = {"start": "body", "TEXT": "/(?s:.*)/"}
        if form.reasoning_tags:
            opening, closing = form.reasoning_tags
            if closing in self._ids:
                rules["thought"] = f"TEXT {self._literal(closing)}"
            else:
                rules[f"thought[suffix={json.dumps(closing)}]"] = "TEXT"
            rest = r"thought /\n{0,2}/"
            opened = rest if form.starts_in_reasoning else f"({self._literal(opening)} {rest})?"
            rules["start"] = f"{opened} body"
        if form.must_call:
            rules["call"] = " | ".join(_call(tool["function"]) for tool in form.tools)
            rules["body"] = r'call ("\n" call)*' if form.several_calls else "call"
        else:
            rules["body"] = _json(form.schema or {})
            if form.call_tags:  # the model may call tools first, in its own format
                marks = [f"<[{i}]>" for t, i in self._ids.items() if t in "\0".join(form.tags)]
                free = " | ".join(["/(?s:.+)/", *marks])
                rules["body"] += rf" | /\n{{0,2}}/ {self._literal(form.call_tags[0])} ({free})*"
        return "\n".join(f"{name}: {rule}" for name, rule in rules.items())

    def _literal(self, tag: str) -> str:
        """The tag, with each control token in it as that token."""
        tokens = sorted((text for text in self._ids if text in tag), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, tokens))})", tag) if tokens else [tag]
        return " ".join(f"<[{self._ids[p]}]>" if p in tokens else _text(p) for p in parts if p)


def _llguidance() -> ModuleType:
    """It is optional, since it has no wheel for the older systems that many cards run on."""
    try:
        import llguidance
    except ImportError as error:
        raise ArgumentError(
            "response_format and a forced tool call need llguidance, from the extra "
            "zoo-core[grammar]: in zoo's checkout, run pip install '.[grammar]'"
        ) from error
    return llguidance


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _json(schema: Json) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _SPACING})


def _call(function: Json) -> str:
    start = '{"name": ' + _text(function["name"]) + ARGUMENTS
    schema = (function.get("parameters") or _NO_PARAMETERS) | {"type": "object"}
    return f'{_text(start)} {_json(schema)} "}}"'


def _reason(matcher: "LLMatcher") -> str:
    """llguidance's first line, without the place in a grammar that the user never wrote."""
    return re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().strip().splitlines()[0])
