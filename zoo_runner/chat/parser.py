"""Sort an answer's text, as it arrives, into reasoning, content and tool calls."""

import uuid
from collections.abc import Callable, Collection, Mapping

from zoo_core.plugin.chat import Channels, ChatFormat
from zoo_runner.chat.answer import Answer, AnswerForm
from zoo_runner.chat.calls import Call, read_calls

_FIRST_MARK = 0xD800


class Marks:
    """One character for each token that matters as a token, to tell it from the same letters.

    The characters are lone surrogates, which no decoded text holds.
    """

    def __init__(self, shown: Mapping[int, str], hidden: Mapping[int, str]) -> None:
        """Both give tokens' texts by id. The `hidden` ones are left out of the output."""
        self.shown, tokens = shown.keys(), {**hidden, **shown}
        self.of_token = {token: chr(_FIRST_MARK + n) for n, token in enumerate(tokens)}
        self._of_text = {tokens[token]: mark for token, mark in self.of_token.items()}
        self._output = {ord(mark): shown.get(token, "") for token, mark in self.of_token.items()}

    def mark(self, text: str) -> str:
        for spelling in sorted(self._of_text, key=len, reverse=True):
            text = text.replace(spelling, self._of_text[spelling])
        return text

    def unmark(self, text: str) -> str:
        return text.translate(self._output)


def overlap(text: str, wanted: Collection[str]) -> int:
    """How many characters at the end of `text` may be the start of one of `wanted`."""
    longest = 0
    for one in wanted:
        at = text.find(one[0], max(0, len(text) - len(one) + 1))
        while at >= 0 and not one.startswith(text[at:]):
            at = text.find(one[0], at + 1)
        if at >= 0:
            longest = max(longest, len(text) - at)
    return longest


class AnswerParser:
    """Each state is a method. It reads what it can of `_held`, and returns the next state if any.

    Whitespace around reasoning and calls belongs to the format, and is dropped.
    """

    def __init__(self, form: AnswerForm, marks: Marks) -> None:
        self.calls = 0
        self._form, self._marks = form, marks
        self._think, self._end_think = map(marks.mark, form.format.reasoning_tags or ("", ""))
        self._call, self._end_call = map(marks.mark, form.format.call_tags or ("", ""))
        self._held, self._after_tag, self._final = "", form.starts_in_reasoning, False
        self._opening = ""  # the last tag and the whitespace before it, in case it opens no call
        self._end_token: str | None = None
        self._gained = Answer()
        self._body: _State = self._forced_call if form.must_call else self._content
        self._state: _State = self._body
        if form.format.reasoning_tags:
            self._state = self._reasoning if form.starts_in_reasoning else self._start

    @property
    def in_call(self) -> bool:
        return self._state in (self._call_block, self._calls_in_reasoning)

    def feed(self, marked_text: str, *, final: bool, end_token: str | None = None) -> None:
        """`end_token` is the text of the token with which the model ended its turn, if it did."""
        self._held, self._final, self._end_token = self._held + marked_text, final, end_token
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
        text, tag = self._until(self._end_think, self._call)
        self._gained.reasoning += text
        if not tag:
            return None
        return self._body if tag == self._end_think else self._calls_in_reasoning

    def _calls_in_reasoning(self) -> "_State | None":
        """They are calls if the model ends its turn with them. Otherwise they were only drafts."""
        written, _, content = self._held.partition(self._end_think)
        _, closed, rest = written.rpartition(self._end_call)
        rest = rest.strip()
        at_a_tag = any(tag.startswith(rest[: len(tag)]) for tag in (self._call, self._end_think))
        if not content.strip() and (at_a_tag or not closed):
            if not self._final:
                return None
            if self._end_token is not None and not rest and self._add_blocks(self._call + written):
                self._held = ""
                return self._content
        self._gained.reasoning += self._marks.unmark(self._opening)
        self._after_tag = False
        return self._reasoning

    def _add_blocks(self, text: str) -> bool:
        """Add the calls of a text that is nothing but blocks of calls."""
        calls: list[Call] = []
        for block in map(str.lstrip, text.split(self._end_call)[:-1]):
            found = block.startswith(self._call) and self._read(block.removeprefix(self._call))
            if not found:
                return False
            calls += found
        return self._add_calls(calls)

    def _content(self) -> "_State | None":
        text, tag = self._until(self._call)
        self._gained.text += text
        return self._call_block if tag else None

    def _until(self, *tags: str) -> tuple[str, str | None]:
        """The text that is certainly before the first of the tags, and that tag if it has come."""
        if self._after_tag:
            self._held = self._held.lstrip("\n")
            self._after_tag = not self._held
        text, tags = self._held, tuple(filter(None, tags))
        if tag := min((tag for tag in tags if tag in text), key=text.find, default=None):
            before, _, self._held = text.partition(tag)
            text, self._after_tag = before.rstrip(), True
            self._opening = before[len(text) :] + tag
        else:
            if tags and not self._final:
                text = text[: len(text) - overlap(text, tags)].rstrip()
            self._held = self._held[len(text) :]
        return self._marks.unmark(text), tag

    def _call_block(self) -> "_State | None":
        block, closed, rest = self._held.partition(self._end_call)
        if not closed and not self._final:
            return None
        is_whole = closed or self._marks.mark(self._end_token or "") == self._end_call
        if not (is_whole and self._add_calls(self._read(block))):
            # It is cut off or malformed, so the client gets it as it was written.
            self._gained.text += self._marks.unmark(self._opening + block + closed)
            self._after_tag = False
        self._held = rest
        return self._content

    def _forced_call(self) -> "_State | None":
        line, ended, rest = self._held.lstrip("\n").partition("\n")
        if not line or not (ended or self._final):
            return None
        self._held, line = rest, self._marks.unmark(line)
        if not self._add_calls(read_calls(line, ChatFormat(), self._form.tools)):  # cut off
            self._gained.text += line
        return self._forced_call

    def _read(self, block: str) -> list[Call]:
        return read_calls(self._marks.unmark(block), self._form.format, self._form.tools)

    def _add_calls(self, calls: list[Call]) -> bool:
        for call in calls:
            if self._form.several_calls or not self.calls:
                self.calls += 1
                head = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                self._gained.tool_calls.append({**head, "function": call._asdict()})
        return bool(calls)


class ChannelParser(AnswerParser):
    """For a format with `channels`. Two messages on one channel are joined by a line feed."""

    def __init__(self, form: AnswerForm, marks: Marks, channels: Channels) -> None:
        super().__init__(form, marks)
        self._channel_of, self._state = channels.channel_of, self._header
        self._body_tag, self._end_tag = marks.mark(channels.body_tag), marks.mark(channels.end_tag)
        self._used: set[str] = set()

    def _header(self) -> "_State | None":
        header, ended, rest = self._held.partition(self._body_tag)
        if not ended:
            if self._end_token is not None:  # the model wrote a plain answer, with no header
                self._gained.text += self._marks.unmark(header)
            return None
        self._held, self._opening, self._after_tag = rest, header + ended, False
        channel = self._channel_of(self._marks.unmark(header))
        if channel == "call":
            return self._call_block
        if channel in self._used:
            self._held = "\n" + rest
        self._used.add(channel)
        return self._reasoning if channel == "reasoning" else self._body

    def _reasoning(self) -> "_State | None":
        text, tag = self._until(self._end_tag)
        self._gained.reasoning += text
        return self._header if tag else None

    def _content(self) -> "_State | None":
        text, tag = self._until(self._end_tag)
        self._gained.text += text
        return self._header if tag else None

    def _call_block(self) -> "_State | None":
        ends = [tag for tag in (self._end_call, self._end_tag) if tag and tag in self._held]
        if not ends and not self._final:
            return None
        body, rest = self._held, ""
        if ends:
            body, _, rest = body.partition(min(ends, key=body.find))
        is_whole = ends or self._end_token is not None
        if not (self._call and is_whole and self._add_calls(self._read(self._opening + body))):
            self._gained.text += self._marks.unmark(self._opening + body)
        self._held = rest
        return self._header


_State = Callable[[], "_State | None"]
