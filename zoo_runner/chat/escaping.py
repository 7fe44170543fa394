"""Keep the markup that a user typed from becoming control tokens."""

import re
import uuid
from collections.abc import Iterable, Iterator
from itertools import count, groupby
from typing import Any

from zoo_core.host.arguments import ArgumentError

BREAK = uuid.uuid4().hex
"""A prompt is tokenized apart wherever this stands."""
_MOST_VALUES = 250_000


class Escaper:
    """Puts a break inside every piece of markup.

    transformers' `sanitize_control_tokens` would miss a dict's keys, a tag that is no token, and a
    token whose halves end one message and start the next.
    """

    def __init__(self, markup: Iterable[str]) -> None:
        branches = [
            f"{re.escape(first)}(?={_rest_of([text[1:] for text in texts])})"
            for first, texts in groupby(sorted(m for m in markup if m[1:]), lambda text: text[0])
        ]
        self._first_character = re.compile("|".join(branches) or "(?!)")

    def escape(self, value: Any) -> Any:
        try:
            return self._escaped(value, count())
        except RecursionError as error:
            raise ArgumentError("the chat's JSON is nested too deeply", "messages") from error

    def _escaped(self, value: Any, seen: Iterator[int]) -> Any:
        if next(seen) > _MOST_VALUES:
            message = f"the messages and tools have over {_MOST_VALUES:,} JSON keys and values"
            raise ArgumentError(message, "messages")
        if isinstance(value, dict):
            return {self._escaped(k, seen): self._escaped(v, seen) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped(item, seen) for item in value]
        if not isinstance(value, str):
            return value
        return self._first_character.sub(lambda found: found[0] + BREAK, value)


def _rest_of(texts: list[str]) -> str:
    """A pattern for any of the sorted texts, or for a start of one that ends the string.

    It is a trie, since a flat list of a thousand tokens would be tried in full at every "<".
    """
    if not texts[0]:
        return ""
    branches = [
        re.escape(first) + _rest_of([text[1:] for text in group])
        for first, group in groupby(texts, lambda text: text[0])
    ]
    return rf"(?:{'|'.join(branches)}|\Z)"
