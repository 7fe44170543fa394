"""A completion's text, as its tokens arrive."""

from collections.abc import Callable, Sequence


class TextStream:
    """Hands out no half of a character, and nothing that may turn out to start a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._decode, self._stops = decode, stops
        self._window: list[int] = []  # a token's text can depend on the one before it
        self._decoded = 0  # how many of the window's tokens are in `text`
        self._sent = 0
        self._ended = False

    def add(self, token: int) -> None:
        self._window.append(token)
        piece = self._undecoded()
        # The next token may complete a character whose first bytes decode as U+FFFD.
        if piece and not piece.endswith("\ufffd"):
            self._extend(piece)

    def end(self) -> None:
        self._extend(self._undecoded())
        self._ended = True

    def take(self) -> str:
        """What has become certain since the last call."""
        end = len(self.text) - (0 if self._ended else self._held_back())
        piece, self._sent = self.text[self._sent : end], end
        return piece

    def _undecoded(self) -> str:
        known = self._decode(self._window[: self._decoded])
        return self._decode(self._window)[len(known) :]

    def _extend(self, piece: str) -> None:
        del self._window[: self._decoded]
        self._decoded = len(self._window)
        self.text += piece
        found = [at for stop in self._stops if (at := self.text.find(stop, self._sent)) >= 0]
        if found:
            self.text, self.stopped = self.text[: min(found)], True

    def _held_back(self) -> int:
        unsent = self.text[self._sent :]
        starts = (stop[:n] for stop in self._stops for n in range(min(len(stop), len(unsent) + 1)))
        return max((len(start) for start in starts if unsent.endswith(start)), default=0)
