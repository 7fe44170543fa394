"""A completion's text, as its tokens arrive."""

from collections.abc import Sequence
from functools import lru_cache

from tokenizers.decoders import DecodeStream

from zoo_runner.chat.answer import Answer, AnswerForm, tags_of
from zoo_runner.chat.parser import AnswerParser, ChannelParser, Marks, overlap
from zoo_runner.checkpoint.tokenizer import Tokenizer

_MOST_CONTEXT = 16  # tokens


@lru_cache(maxsize=8)
def _marks_and_stops(
    tokenizer: Tokenizer, tags: tuple[str, ...], stops: tuple[str, ...]
) -> tuple[Marks, set[str]]:
    """A request's choices share them, since a tokenizer can have a thousand added tokens."""
    added = tokenizer.added.items()
    specials = [(token, text) for token, text in added if token in tokenizer.special]
    marks = Marks(
        shown={token: text for token, text in added if any(text in tag for tag in tags)},
        hidden={token: text for token, text in specials if any(text in s for s in stops)},
    )
    return marks, {*stops, *map(marks.mark, stops)}


class TextStream:
    """Hands out no half of a character, and nothing that may turn out to start a stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        stops: Sequence[str],
        form: AnswerForm,
        min_tokens: int = 0,
    ) -> None:
        self.stopped = False
        self._tokenizer, self._tokens_until_stops = tokenizer, min_tokens + 1
        self._marks, self._stops = _marks_and_stops(tokenizer, tags_of(form.format), tuple(stops))
        self._parser = AnswerParser(form, self._marks)
        if channels := form.format.channels:
            self._parser = ChannelParser(form, self._marks, channels)
        self._decoder = DecodeStream(self._context(prompt) if form.continues_prompt else [], True)
        self._undecoded: list[int] = []
        self._held = ""

    @property
    def called_a_tool(self) -> bool:
        return self._parser.calls > 0

    def add(self, token: int) -> None:
        text, tokenizer = self._decoded(token), self._tokenizer
        self._tokens_until_stops -= 1
        if token in tokenizer.special and token not in self._marks.shown and self._parser.in_call:
            text += tokenizer.added[token]  # elsewhere it is left out, but nothing of a call is
        elif mark := self._marks.of_token.get(token):
            if token not in tokenizer.special:
                text = text.removesuffix(tokenizer.added[token])
            text += mark
        self._pass_on(text, final=False)

    def end(self, end_token: int | None = None) -> None:
        """`end_token` is the one with which the model ended its turn, if it was not cut off."""
        if not self.stopped:
            spelling = None if end_token is None else self._tokenizer.added.get(end_token, "")
            self._pass_on(self._tokenizer.decode(self._undecoded), final=True, end_token=spelling)

    def take(self) -> Answer:
        """What has become certain since the last call."""
        return self._parser.take()

    def _context(self, prompt: Sequence[int]) -> list[int]:
        """The prompt's last whole characters: SentencePiece drops a space that starts a text."""
        for count in range(1, min(len(prompt), _MOST_CONTEXT) + 1):
            text = self._tokenizer.decode(prompt[-count:])
            if text and "\ufffd" not in text:
                return list(prompt[-count:])
        return []

    def _decoded(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text: str | None = self._decoder.step(self._tokenizer.backend, token)
        except Exception:  # plain: a stray byte has spoilt characters that were already handed out
            text = self._tokenizer.decode(self._undecoded)
            self._decoder = DecodeStream([token], skip_special_tokens=True)
        if text is not None:
            self._undecoded = []
        return text or ""

    def _pass_on(self, text: str, *, final: bool, end_token: str | None = None) -> None:
        text = self._held + text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found and self._tokens_until_stops <= 0:
            text, final, end_token, self.stopped = text[: min(found)], True, None, True
        certain = len(text) if final else len(text) - overlap(text, self._stops)
        self._held = text[certain:]
        self._parser.feed(text[:certain], final=final, end_token=end_token)
