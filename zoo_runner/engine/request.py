"""One prompt's way through the engine."""

import hashlib
import time
from array import array
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Literal

from zoo_core.plugin.step import PAGE_SIZE, Chunk
from zoo_runner.chat.grammar import Grammar
from zoo_runner.chat.stream import TextStream
from zoo_runner.engine.sampler import Sampler
from zoo_runner.engine.sampling import Logprobs, Sampling

FinishReason = Literal["stop", "length", "tool_calls"]

_MASK_SECONDS = 0.01  # that a step waits for grammars. A request whose mask is late sits steps out.


@dataclass(eq=False)
class Request:
    tokens: list[int]
    """The prompt, then the new tokens."""
    sampling: Sampling
    length_limit: int
    stop_ids: Collection[int]
    stream: TextStream | None
    grammar: Grammar | None = None
    choice: int = 0
    """Its number among the answers to one prompt."""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    """From the prompt's second token on, if they were asked for."""
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    cached: int = 0
    reused: int = 0
    """How many of the prompt's tokens came from the prefix cache."""
    fork: int = 0
    """Where its prompt parts from an earlier one's. Later prompts are likely to part there too."""
    pages: list[int] = field(default_factory=list)
    slot: int = 0
    group: int = 0
    """The data-parallel group whose cache has its pages and its slot."""
    draft: int | None = None
    """A guess at the next token, which the next step runs as well."""
    drafted: int = 0
    accepted: int = 0
    _page_keys: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.prompt_length = self.length
        self.sampler = Sampler(self.sampling, self.tokens, self.grammar, self.stop_ids, self.choice)
        self.finish_if_full()

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def done(self) -> bool:
        return bool(self.finish_reason or self.error)

    @property
    def ready(self) -> bool:
        """Whether its next token can be chosen, which a grammar's mask may delay."""
        return self.grammar is None or self.grammar.ready

    @property
    def unscored(self) -> range:
        """The positions whose logits the prompt's log-probabilities still need."""
        end = self.prompt_length - 1 if self.sampling.scores_prompt else 0
        return range(len(self.prompt_logprobs), end)

    def finish_if_full(self) -> None:
        """A request that may add no token ends once its prompt is scored."""
        if self.prompt_length >= self.length_limit and not self.unscored:
            self.finish_reason = "length"

    def next_chunk(self, most: int) -> Chunk:
        tokens = self.tokens[self.cached : self.cached + most]
        guess = [] if self.draft is None else [self.draft]
        return Chunk((tokens + guess)[:most], self.cached, self.pages, self.slot)

    def page_keys(self, tokens: int, lookahead: int) -> list[bytes]:
        """For each full page of the first `tokens`, a digest of all that its contents depend on."""
        keys, count = self._page_keys, tokens // PAGE_SIZE
        for page in range(len(keys), count):
            own = array("q", self.tokens[page * PAGE_SIZE : (page + 1) * PAGE_SIZE + lookahead])
            keys.append(hashlib.sha256(b"".join([*keys[-1:], own.tobytes()])).digest())
        return keys[:count]

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_ids:
            self._finish(stopped=True, end_token=token)
            return
        if self.stream:
            self.stream.add(token)
        if self.ready or (self.stream and self.stream.stopped):
            self._finish_if_over()

    def wait_for_mask(self, deadline: float) -> None:
        """With the mask comes the news of whether the last token completed the grammar."""
        if self.grammar and not self.done:
            try:
                self.grammar.wait(deadline - time.monotonic())
                if self.ready:
                    self._finish_if_over()
            except Exception as error:  # it is this request's alone
                self.error = error

    def _finish_if_over(self) -> None:
        stopped = (self.stream and self.stream.stopped) or (self.grammar and self.grammar.finished)
        if stopped or self.length >= self.length_limit:
            self._finish(stopped=bool(stopped))

    def _finish(self, *, stopped: bool, end_token: int | None = None) -> None:
        if stream := self.stream:
            stream.end(end_token)
        if not (stopped or (stream and stream.stopped)):
            self.finish_reason = "length"
        else:
            self.finish_reason = "tool_calls" if stream and stream.called_a_tool else "stop"


def mask_deadline() -> float:
    return time.monotonic() + _MASK_SECONDS


def collect_masks(running: Iterable[Request], ran: Collection[Request]) -> list[Request]:
    """After a step, in which `ran` ran. Returns the requests that their grammars ended."""
    constrained = [request for request in running if request.grammar]
    for request in constrained:
        request.wait_for_mask(0)  # so that all the grammars work at once
    deadline = mask_deadline()
    for request in constrained:
        if request in ran or not ran:
            request.wait_for_mask(deadline)
    return [request for request in constrained if request.done]
