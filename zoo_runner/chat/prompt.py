"""From a chat to its prompt's tokens. Whatever a user wrote stays plain text."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from zoo_core.errors import ZooError, first_line
from zoo_core.host.arguments import ArgumentError
from zoo_core.plugin.chat import ChatFormat
from zoo_runner.chat.answer import AnswerForm, tags_of
from zoo_runner.chat.escaping import BREAK, Escaper
from zoo_runner.chat.messages import Chat
from zoo_runner.chat.strict import Json, UnsupportedArgument
from zoo_runner.checkpoint.tokenizer import Tokenizer

_DELIMITED = re.compile(r"<[^\w\s/].*>")  # such as <|im_start|>, which is not always special
_TEMPLATE_SECONDS = 3.0
_SLICE = 2**16  # characters
_TOKENS_FOR_A_CUT = 64  # more than a text gains by being cut in one place


class PromptTooLong(ZooError):
    """The prompt does not fit in the context."""


def refuse_if_far_too_long(tokenizer: Tokenizer, text: str, limit: int) -> None:
    """Tokenizing takes 100 bytes or more a token, so a long text is first counted in slices."""
    tokens = text.count(BREAK) // 2
    if len(text) > max(_SLICE, 4 * limit) and tokens <= limit:
        text, tokens = text.replace(BREAK, ""), 0
        for start in range(0, len(text), _SLICE):
            tokens += len(tokenizer.encode(text[start : start + _SLICE])) - _TOKENS_FOR_A_CUT
            if tokens > limit:
                break
    if tokens > limit:
        raise PromptTooLong(
            f"the prompt has over {tokens} tokens, past the model's context limit of {limit}"
        )


@contextmanager
def _cpu_time_limit(seconds: float) -> Iterator[None]:
    """For this thread's Python. Some templates take time by the square or the cube of the chat."""
    deadline, calls, earlier = time.thread_time() + seconds, count(), sys.gettrace()

    def on_call(*_: object) -> None:
        if not next(calls) % 1000 and time.thread_time() > deadline:
            raise ZooError(f"this chat takes it more than {seconds:g} s of CPU time")

    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(earlier)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer, self._format = tokenizer, chat_format
        tags = tags_of(chat_format)
        written = "\0".join([str(tokenizer.template), *tags])
        self.controls = [
            text
            for number, text in tokenizer.added.items()
            if number in tokenizer.special
            or _DELIMITED.fullmatch(text)
            or (text in written and re.search(r"[^\w\s]", text))
        ]
        """The text of each token that has a meaning in a prompt, beyond its letters."""
        self._escaper = Escaper([*self.controls, *tags])

    def encode(self, chat: Chat, limit: int = sys.maxsize) -> tuple[list[int], AnswerForm]:
        """The prompt, with the assistant's turn opened, and the form that the answer will have."""
        forced = chat.forced_tools
        may_call = bool(chat.tools) and chat.tool_choice == "auto"
        if may_call and not self._format.call_tags:
            cause = "this model's plugin cannot read its tool calls"
            advice = "force a call with tool_choice"
            raise UnsupportedArgument(f"tools is not supported: {cause}, so {advice}", "tools")
        text = self._render(chat)
        refuse_if_far_too_long(self._tokenizer, text, limit)
        own, opened = self._format, False
        if own.reasoning_tags and not own.channels:
            opened, closed = map(text.rstrip().endswith, own.reasoning_tags)
            if closed:  # that is how thinking is switched off
                own = replace(own, reasoning_tags=None)
        if not may_call:
            own = replace(own, call_tags=None, other_tags=own.other_tags if own.channels else ())
        form = AnswerForm(
            format=own,
            starts_in_reasoning=opened,
            tools=forced or chat.tools,
            must_call=bool(forced),
            several_calls=chat.parallel_tool_calls and isinstance(chat.tool_choice, str),
            constraint=chat.constraint(),
            continues_prompt=False,
        )
        return self._tokenizer.encode_pieces(text.split(BREAK)), form

    def _render(self, chat: Chat) -> str:
        own = self._format
        turns = [message.for_template(own.part_separator) for message in chat.messages]
        given = [[*map(self._with_reasoning_apart, turns)], chat.tools or None]
        messages, tools, arguments = self._escaper.escape([*given, chat.template_arguments])
        for message, turn in zip(messages, turns, strict=True):
            message["role"] = turn["role"]
        try:
            messages = own.adapt(messages, tools) if own.adapt else messages
            if own.render and not self._tokenizer.template:
                return own.render(messages, tools, **arguments)
        except Exception as error:  # like a template, a plugin's code can raise anything
            raise ArgumentError(first_line(error), "messages") from error
        if not self._tokenizer.template:
            raise ZooError(
                "this checkpoint has no chat template: use --raw, or /v1/completions, "
                "to continue a text"
            )
        with _cpu_time_limit(_TEMPLATE_SECONDS):
            return self._tokenizer.render(messages, tools, arguments)

    def _with_reasoning_apart(self, turn: Json) -> Json:
        """Some clients send an earlier answer back with its reasoning in front, between tags."""
        tags = self._format.reasoning_tags
        if tags and turn["role"] == "assistant" and "reasoning_content" not in turn:
            reasoning, closed, content = turn["content"].partition(tags[1])
            if closed and reasoning.startswith(tags[0]):
                reasoning = reasoning.removeprefix(tags[0]).strip("\n")
                return turn | {"reasoning_content": reasoning, "content": content.lstrip("\n")}
        return turn
