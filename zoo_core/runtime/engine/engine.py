"""The one engine behind `Model.generate` and the server. One thread at a time may step it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name

import torch

from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.chat import ChatFormat
from zoo_core.plugin.step import Chunk, pages_for
from zoo_core.runtime.chat.answer import AnswerForm
from zoo_core.runtime.chat.grammar import GrammarCompiler
from zoo_core.runtime.chat.messages import TEXT_ONLY, Chat
from zoo_core.runtime.chat.prompt import ChatEncoder
from zoo_core.runtime.chat.stream import TextStream
from zoo_core.runtime.checkpoint.files import stop_ids
from zoo_core.runtime.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_core.runtime.engine import scheduler
from zoo_core.runtime.engine.decoding import Decoding
from zoo_core.runtime.engine.executor import Executor
from zoo_core.runtime.engine.request import Request
from zoo_core.runtime.engine.sampling import Sampling
from zoo_core.runtime.engine.snapshots import Snapshots
from zoo_core.runtime.network import Network

Prompt = str | Sequence[int]

_STATE_BYTES = 2 * 2**30
_SNAPSHOT_BYTES = 2**30


class PromptTooLong(ZooError):
    """The prompt does not fit in the context."""


class Engine:
    """Turns prompts into requests, and runs the scheduler's steps until they have their tokens."""

    def __init__(self, network: Network, folder: Path) -> None:
        self.network, self.folder = network, folder
        self.context_limit = network.config.context_limit
        family, vocabulary = network.plugin.family, network.config.vocab_size
        named = family.chat_format
        self._format: ChatFormat = resolve_name(named) if named else ChatFormat()
        self._media_ids = {network.spec.config.get(key) for key in self._format.media_keys}
        self._stop_ids = {*stop_ids(folder), *network.config.end_tokens}
        self._tokenizer, self._candidates = None, vocabulary
        if has_tokenizer(folder):
            self._tokenizer = tokenizer = Tokenizer(folder)
            tokenizer.template = tokenizer.template or family.chat_template
            self._stop_ids |= tokenizer.end_tokens
            self._candidates = min(tokenizer.size, vocabulary)
        self.executor = Executor(network, network.open(folder))
        self._decoding = Decoding(self.executor, self._candidates)
        self.scheduler = self._new_scheduler(0, 0)

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ZooError(f"{self.folder} has no tokenizer.json, so it takes only token ids")
        return self._tokenizer

    @cached_property
    def _chats(self) -> ChatEncoder:
        return ChatEncoder(self.tokenizer, self._format)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        controls = self._chats.controls
        return GrammarCompiler(self.tokenizer, controls, self._stop_ids, self._candidates)

    def slots_for(self, requests: int) -> int:
        """How many sequences to keep state for. The other requests wait."""
        if each := self.network.cache_bytes(0, 1):
            return min(requests, max(1, _STATE_BYTES // each))
        return scheduler.STEP_TOKENS

    def snapshots_for(self, pages: int) -> int:
        """How many copies of a sequence's state to keep for the prefix cache."""
        each = self.network.cache_bytes(0, 1)
        return min(pages, _SNAPSHOT_BYTES // each) if each else 0

    def reserve(self, pages: int, requests: int) -> None:
        """While idle, make the caches at least this large. Growing them drops what they hold."""
        held, slots = (self.scheduler.pool.size, self.scheduler.slots), self.slots_for(requests)
        if pages > held[0] or slots > held[1]:
            pages, slots = max(pages, held[0]), max(slots, held[1])
            self.scheduler = self._new_scheduler(0, 0)
            self.executor.allocate(pages, slots + self.snapshots_for(pages))
            self.scheduler = self._new_scheduler(pages, slots)

    def _new_scheduler(self, pages: int, slots: int) -> scheduler.Scheduler:
        snapshots, drafting = None, self.network.spec.drafting
        if self.network.cache_bytes(0, 1):
            spare = range(slots, slots + self.snapshots_for(pages))
            snapshots = Snapshots(spare, self.executor.copy_state)
        return scheduler.Scheduler(pages, slots, drafting=drafting, snapshots=snapshots)

    def encode(self, prompt: Prompt) -> list[int]:
        return self.checked(self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt)

    def encode_chat(self, chat: Chat) -> tuple[list[int], AnswerForm]:
        tokens, form = self._chats.encode(chat)
        return self.checked(tokens), form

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

    def request(
        self, prompt: list[int], sampling: Sampling, form: AnswerForm | None = None
    ) -> Request:
        sampling.check_ids(self.network.config.vocab_size)
        form, stream, grammar = form or AnswerForm(), None, None
        if form.must_call or form.schema is not None:
            grammar = self._grammars.compile(form)
        if self.has_tokenizer or sampling.stop:
            stream = TextStream(self.tokenizer, prompt, sampling.stop, form)
        ends = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._stop_ids)}
        limit = min(len(prompt) + sampling.max_tokens, self.context_limit)
        return Request(list(prompt), sampling, limit, ends, stream, grammar)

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
        """Every position's, on the CPU. It disturbs no request, so it may run between steps."""
        pages, size, executor = range(pages_for(len(tokens))), scheduler.STEP_TOKENS, self.executor
        chunks = [Chunk(tokens[at : at + size], at, pages) for at in range(0, len(tokens), size)]
        with executor.own_caches(len(pages)):
            return torch.cat([executor.logits(executor.forward([c])).cpu() for c in chunks])
