"""From a chat to its prompt's tokens. Whatever a user wrote stays plain text."""

import re
import uuid
from collections.abc import Iterable
from typing import Any

from zoo_core.errors import ZooError
from zoo_core.host.arguments import ArgumentError
from zoo_core.plugin.chat import ChatFormat
from zoo_runner.chat.answer import AnswerForm
from zoo_runner.chat.messages import Chat, Json, UnsupportedArgument
from zoo_runner.checkpoint.tokenizer import Tokenizer

_BREAK = uuid.uuid4().hex
_DELIMITED = re.compile(r"<[^\w\s/].*>")  # such as <|im_start|>, which is not always special


class _Escaper:
    """Puts a break inside every piece of markup. The prompt is tokenized apart at each break.

    transformers' `sanitize_control_tokens` would miss a dict's keys, a tag that is no token, and a
    token whose halves end one message and start the next.
    """

    def __init__(self, markup: Iterable[str]) -> None:
        markup = {text for text in markup if len(text) > 1}
        firsts = re.escape("".join({text[0] for text in markup}))
        anywhere = f"(?=[{firsts}])(?={'|'.join(map(re.escape, markup))})."
        self._first_character = re.compile(anywhere if markup else "(?!)", re.DOTALL)
        self._starts = tuple({text[:end] for text in markup for end in range(1, len(text))})

    def __call__(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self(item) for item in value]
        if not isinstance(value, str):
            return value
        broken = self._first_character.sub(rf"\g<0>{_BREAK}", value)
        return broken + _BREAK if value.endswith(self._starts) else broken


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._tokenizer, self._format = tokenizer, chat_format
        tags = [*(chat_format.reasoning_tags or ()), *(chat_format.call_tags or ())]
        tags += chat_format.other_tags
        written = "\0".join([str(tokenizer.template), *tags])
        self.controls = [
            text
            for number, text in tokenizer.added.items()
            if number in tokenizer.special
            or _DELIMITED.fullmatch(text)
            or (text in written and re.search(r"[^\w\s]", text))
        ]
        """The text of each token that has a meaning in a prompt, beyond its letters."""
        self._escaped = _Escaper([*self.controls, *tags])

    def encode(self, chat: Chat) -> tuple[list[int], AnswerForm]:
        """The prompt, with the assistant's turn opened, and the form that the answer will have."""
        forced = chat.forced_tools
        may_call = bool(chat.tools) and chat.tool_choice == "auto"
        if may_call and not self._format.call_tags:
            cause = "this model's plugin cannot read its tool calls"
            advice = "force a call with tool_choice"
            raise UnsupportedArgument(f"tools is not supported: {cause}, so {advice}", "tools")
        text = self._render(chat)
        tags = self._format.reasoning_tags
        opened, closed = map(text.rstrip().endswith, tags) if tags else (False, False)
        form = AnswerForm(
            reasoning_tags=None if closed else tags,  # that is how thinking is switched off
            starts_in_reasoning=opened,
            call_tags=self._format.call_tags if may_call else None,
            call_field=self._format.call_field,
            other_tags=self._format.other_tags if may_call else (),
            tools=forced or chat.tools,
            must_call=bool(forced),
            several_calls=chat.parallel_tool_calls and isinstance(chat.tool_choice, str),
            schema=chat.response_format.required_schema,
            continues_prompt=False,
        )
        return self._tokenizer.encode_pieces(text.split(_BREAK)), form

    def _render(self, chat: Chat) -> str:
        turns = [self._with_reasoning_apart(message.for_template()) for message in chat.messages]
        try:
            messages = [self._escaped(turn) | {"role": turn["role"]} for turn in turns]
            tools, arguments = self._escaped([chat.tools or None, chat.template_arguments])
        except RecursionError as error:
            raise ArgumentError("the chat's JSON is nested too deeply", "messages") from error
        if self._tokenizer.template:
            return self._tokenizer.render(messages, tools, arguments)
        if not self._format.render:
            raise ZooError(
                "this checkpoint has no chat template: use --raw, or /v1/completions, "
                "to continue a text"
            )
        try:
            return self._format.render(messages, tools, **arguments)
        except ValueError as error:
            raise ArgumentError(str(error), "messages") from error

    def _with_reasoning_apart(self, turn: Json) -> Json:
        """Some clients send an earlier answer back with its reasoning in front, between tags."""
        tags = self._format.reasoning_tags
        if tags and turn["role"] == "assistant" and "reasoning_content" not in turn:
            reasoning, closed, content = turn["content"].partition(tags[1])
            if closed and reasoning.startswith(tags[0]):
                reasoning = reasoning.removeprefix(tags[0]).strip("\n")
                return turn | {"reasoning_content": reasoning, "content": content.lstrip("\n")}
        return turn
