"""A completion's text, as its tokens arrive."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from zoo_runner.chat.answer import Answer, AnswerForm, AnswerParser, Marks, overlap
from zoo_runner.checkpoint.tokenizer import Tokenizer

_MOST_CONTEXT = 16  # tokens


class TextStream:
    """Hands out no half of a character, and nothing that may turn out to start a stop string."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str], form: AnswerForm
    ) -> None:
        self.stopped = False
        self._tokenizer = tokenizer
        added, tags = tokenizer.added.items(), form.tags
        specials = [(token, text) for token, text in added if token in tokenizer.special]
        self._marks = Marks(
            shown={token: text for token, text in added if any(text in tag for tag in tags)},
            hidden={token: text for token, text in specials if any(text in s for s in stops)},
        )
        self._stops = {*stops, *map(self._marks.mark, stops)}
        self._parser = AnswerParser(form, self._marks)
        self._decoder = DecodeStream(self._context(prompt) if form.continues_prompt else [], True)
        self._undecoded: list[int] = []
        self._held = ""

    @property
    def called_a_tool(self) -> bool:
        return self._parser.calls > 0

    def add(self, token: int) -> None:
        text = self._decoded(token)
        if mark := self._marks.of_token.get(token):
            if token not in self._tokenizer.special:
                text = text.removesuffix(self._tokenizer.added[token])
            text += mark
        self._pass_on(text, final=False)

    def end(self) -> None:
        if not self.stopped:
            self._pass_on(self._tokenizer.decode(self._undecoded), final=True)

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

    def _pass_on(self, text: str, *, final: bool) -> None:
        text = self._held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            text, final, self.stopped = text[: min(found)], True, True
        certain = len(text) if final else len(text) - overlap(text, self._stops)
        self._held = text[certain:]
        self._parser.feed(text[:certain], final=final)
