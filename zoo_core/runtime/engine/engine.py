"""The one engine behind `Model.generate` and the server. One thread at a time may step it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch

from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.step import Chunk, pages_for
from zoo_core.runtime.checkpoint.files import stop_ids
from zoo_core.runtime.checkpoint.tokenizer import Tokenizer, Turn, has_tokenizer
from zoo_core.runtime.engine import scheduler
from zoo_core.runtime.engine.decoding import Decoding
from zoo_core.runtime.engine.executor import Executor
from zoo_core.runtime.engine.request import Request
from zoo_core.runtime.engine.sampling import Sampling
from zoo_core.runtime.engine.text import TextStream
from zoo_core.runtime.network import Network

Prompt = str | Sequence[int]

TEXT_ONLY = "zoo runs text only: it takes no image, video or audio"
_STATE_BYTES = 2 * 2**30


class PromptTooLong(ZooError):
    """The prompt does not fit in the context."""


class Engine:
    def __init__(self, network: Network, folder: Path) -> None:
        self.network = network
        self.context_limit = network.config.context_limit
        self._folder = folder
        template = network.plugin.family.chat_template
        self._tokenizer = Tokenizer(folder, template) if has_tokenizer(folder) else None
        self._stop_ids = {*stop_ids(folder), *network.config.end_tokens}
        self._stop_ids |= self._tokenizer.end_tokens if self._tokenizer else set()
        self._media_ids = {network.spec.config.get(f"{m}_token_id") for m in ("image", "video")}
        self.executor = Executor(network, network.open(folder))
        vocabulary = network.config.vocab_size
        candidates = min(self._tokenizer.size, vocabulary) if self._tokenizer else vocabulary
        self._decoding = Decoding(self.executor, candidates)
        self.scheduler = self._new_scheduler(0, 0)

    @property
    def speaks(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ZooError(f"{self._folder} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    def slots_for(self, requests: int) -> int:
        """How many sequences to keep state for. The other requests wait."""
        if each := self.network.cache_bytes(0, 1):
            return min(requests, max(1, _STATE_BYTES // each))
        return scheduler.STEP_TOKENS

    def reserve(self, pages: int, requests: int) -> None:
        """While idle, make the caches at least this large. Growing them drops what they hold."""
        held, slots = (self.scheduler.pool.size, self.scheduler.slots), self.slots_for(requests)
        if pages > held[0] or slots > held[1]:
            sizes = max(pages, held[0]), max(slots, held[1])
            self.scheduler = self._new_scheduler(0, 0)
            self.executor.allocate(*sizes)
            self.scheduler = self._new_scheduler(*sizes)

    def _new_scheduler(self, pages: int, slots: int) -> scheduler.Scheduler:
        # Pages alone cannot resume a model that also keeps state for each sequence.
        stateless, drafting = not self.network.cache_bytes(0, 1), self.network.spec.drafting
        return scheduler.Scheduler(pages, slots, share_prefixes=stateless, drafting=drafting)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.checked(self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)

    def encode_chat(self, turns: Sequence[Turn]) -> list[int]:
        return self.checked(self.tokenizer.encode_chat(turns))

    def checked(self, token_ids: Sequence[int]) -> list[int]:
        if isinstance(token_ids, str | bytes | Mapping) or not isinstance(token_ids, Iterable):
            raise ZooError(f"expected a list of token ids, not {token_ids!r}: {TEXT_ONLY}")
        last = self.network.config.vocab_size - 1
        tokens = [whole_number("a token id", token, 0, last) for token in token_ids]
        if not tokens:
            raise ZooError("the prompt is empty")
        if media := self._media_ids.intersection(tokens):
            raise ZooError(f"token {media.pop()} stands for an image or a video, and {TEXT_ONLY}")
        if len(tokens) > self.context_limit:
            raise PromptTooLong(
                f"the prompt has {len(tokens)} tokens, "
                f"past the model's context limit of {self.context_limit}"
            )
        return tokens

    def request(self, prompt: list[int], sampling: Sampling) -> Request:
        limit = min(len(prompt) + sampling.max_tokens, self.context_limit)
        speaks = self.speaks or sampling.stop
        stream = TextStream(self.tokenizer.decode, sampling.stop) if speaks else None
        return Request(list(prompt), sampling, limit, self._stop_ids, stream)

    def step(self) -> list[Request]:
        """Returns the requests that ran. If the step fails, they end with its error."""
        chunks = self.scheduler.plan()
        try:
            with torch.inference_mode():
                self._decoding.run(chunks)
        except Exception as error:
            for request in chunks:
                request.error = error
        self.scheduler.settle(chunks)
        return list(chunks)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """While idle: every position's, on the CPU."""
        self.reserve(pages_for(len(tokens)), 1)
        pool, size, executor = self.scheduler.pool, scheduler.STEP_TOKENS, self.executor
        pages = pool.take(pages_for(len(tokens)))
        chunks = [Chunk(tokens[at : at + size], at, pages) for at in range(0, len(tokens), size)]
        try:
            return torch.cat([executor.logits(executor.forward([c])).cpu() for c in chunks])
        finally:
            pool.release(pages)
