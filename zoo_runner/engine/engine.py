"""The one engine behind `Model.generate` and the server. One thread at a time may step it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import torch

from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.chat import ChatFormat
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.chat.answer import AnswerForm
from zoo_runner.chat.formats import format_of, variant_for
from zoo_runner.chat.grammar import GrammarCompiler, GrammarProcess
from zoo_runner.chat.lark import GrammarSource
from zoo_runner.chat.messages import TEXT_ONLY, Chat
from zoo_runner.chat.prompt import ChatEncoder, PromptTooLong, refuse_if_far_too_long
from zoo_runner.chat.stream import TextStream
from zoo_runner.checkpoint.files import stop_ids
from zoo_runner.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_runner.engine import scheduler
from zoo_runner.engine.decoding import Decoding
from zoo_runner.engine.executor import Executor
from zoo_runner.engine.groups import Schedulers
from zoo_runner.engine.memory import CacheSize, Memory
from zoo_runner.engine.request import Request, collect_masks
from zoo_runner.engine.sampling import Sampling
from zoo_runner.execution.network import Network

Prompt = str | Sequence[int]


class Engine:
    """Turns prompts into requests, and runs the scheduler's steps until they have their tokens."""

    def __init__(self, network: Network, folder: Path, enforce_eager: bool = False) -> None:
        self.network, self.folder = network, folder
        self.context_limit = network.config.context_limit
        self.memory, self.cache_size = Memory(network), CacheSize()
        family, vocabulary = network.plugin.family, network.config.vocab_size
        self._format = format_of(family)
        self.chat_format: ChatFormat | None = None
        """Set it before the first chat, to override the format that the checkpoint fits."""
        self._media_ids = {network.spec.config.get(key) for key in self._format.media_keys}
        self._stop_ids = {*stop_ids(folder), *network.config.end_tokens}
        self._tokenizer, self._candidates = None, vocabulary
        if has_tokenizer(folder):
            self._tokenizer = tokenizer = Tokenizer(folder)
            tokenizer.template = tokenizer.template or family.chat_template
            self._stop_ids |= tokenizer.end_tokens
            self._candidates = min(tokenizer.size, vocabulary)
        checkpoint = network.open(folder)
        self.executor = Executor(network, checkpoint, self._candidates, replay=not enforce_eager)
        self._decoding = Decoding(self.executor)
        self.scheduler = self._new_scheduler()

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
        fitting = variant_for(self._format, self.tokenizer.template, self.network.spec.config)
        return ChatEncoder(self.tokenizer, self.chat_format or fitting)

    @cached_property
    def _grammars(self) -> GrammarCompiler:
        controls = self._chats.controls
        return GrammarCompiler(self.tokenizer, controls, self._stop_ids, self._candidates)

    def reserve_for(self, needs: list[int]) -> None:
        """Caches for one call's requests, which each need so many pages."""
        self._grow(self.memory.for_call(needs))

    def reserve(self, pages: int | None, requests: int) -> None:
        """Caches for a server. Without `pages`, they are as large as a card allows."""
        self._grow(self.memory.for_server(requests, pages))

    def _grow(self, wanted: CacheSize) -> None:
        """While idle, make each group's caches this large or more. Growing them empties them."""
        held = self.cache_size
        if wanted.pages <= held.pages and wanted.slots <= held.slots:
            return
        # On a card, more pages may leave room for less state than it has now.
        size = wanted if self.network.platform.is_card else CacheSize(*map(max, wanted, held))
        self.cache_size = CacheSize()
        self.scheduler = self._new_scheduler()
        self.executor.release()
        self.memory.require_caches(size)
        self.executor.allocate(size.pages, size.slots + size.snapshots)
        self.cache_size = size
        self.scheduler = self._new_scheduler()

    def _new_scheduler(self) -> Schedulers:
        return Schedulers.of(self.network, self.cache_size, self.executor.copy_state)

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            refuse_if_far_too_long(self.tokenizer, prompt, self.context_limit)
            prompt = self.tokenizer.encode(prompt)
        return self.checked(prompt)

    def encode_chat(self, chat: Chat) -> tuple[list[int], AnswerForm]:
        tokens, form = self._chats.encode(chat, self.context_limit)
        return self.checked(tokens), form

    def checked(self, token_ids: Sequence[int]) -> list[int]:
        if isinstance(token_ids, str | bytes | Mapping) or not isinstance(token_ids, Iterable):
            raise ZooError(f"expected a list of token ids, not {token_ids!r}: {TEXT_ONLY}")
        given, last = list(token_ids), self.network.config.vocab_size - 1
        if len(given) > self.context_limit:
            raise PromptTooLong(
                f"the prompt has {len(given)} tokens, "
                f"past the model's context limit of {self.context_limit}"
            )
        tokens = [whole_number("a token id", token, 0, last) for token in given]
        if not tokens:
            raise ZooError("the prompt is empty")
        if media := self._media_ids.intersection(tokens):
            raise ZooError(f"token {media.pop()} stands for an image or a video, and {TEXT_ONLY}")
        return tokens

    def grammar_source(self, form: AnswerForm) -> GrammarSource | None:
        return self._grammars.source(form) if form.must_call or form.constraint else None

    def compile_grammar(self, source: GrammarSource) -> GrammarProcess:
        return self._grammars.compile(source)

    def request(
        self,
        prompt: list[int],
        sampling: Sampling,
        form: AnswerForm | None = None,
        compiled: GrammarProcess | None = None,
        choice: int = 0,
    ) -> Request:
        """`compiled` is the form's grammar, if it has one."""
        sampling.check_ids(self.network.config.vocab_size)
        form, stream = form or AnswerForm(), None
        grammar = compiled.new_choice() if compiled else None
        if self.has_tokenizer or sampling.stop:
            stream = TextStream(self.tokenizer, prompt, sampling.stop, form, sampling.min_tokens)
        ends = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._stop_ids)}
        limit = min(len(prompt) + sampling.max_tokens, self.context_limit)
        return Request(list(prompt), sampling, limit, ends, stream, grammar, choice)

    def step(self) -> list[Request]:
        """Returns the requests that ran or ended. If the step fails, they end with its error."""
        chunks = self.scheduler.plan()
        try:
            if chunks:  # or else every request waits for its grammar
                with torch.inference_mode(), self.executor.naming_faults():
                    self._decoding.run(chunks)
        except Exception as error:
            for request in chunks:
                request.error = error
        self.scheduler.settle(chunks)
        for request in (ended := collect_masks(self.scheduler.running, chunks)):
            self.scheduler.remove(request)
        return list(dict.fromkeys([*chunks, *ended]))

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """Every position's, on the CPU. It disturbs no request, so it may run between steps."""
        pages, size, executor = range(pages_for(len(tokens))), scheduler.STEP_TOKENS, self.executor
        chunks = [Chunk(tokens[at : at + size], at, pages) for at in range(0, len(tokens), size)]
        height = self.memory.for_call([len(pages)]).pages
        with executor.own_caches(height), executor.naming_faults():
            return torch.cat([executor.logits(executor.forward([c])).cpu() for c in chunks])
