"""The one engine behind `Model.generate` and the server. One thread at a time may step it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch

from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.chat import ChatFormat
from zoo_core.plugin.step import PAGE_SIZE, Chunk, pages_for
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
from zoo_runner.engine.memory import require_room, room_on_the_card
from zoo_runner.engine.request import Request, collect_masks
from zoo_runner.engine.sampling import Sampling
from zoo_runner.engine.snapshots import Snapshots
from zoo_runner.execution.network import Network

Prompt = str | Sequence[int]

_STATE_BYTES = 2 * 2**30
_SNAPSHOT_BYTES = 2**30
_POOL_BYTES = 2 * 2**30  # past this, the prompts of one call take turns
_FEWEST_CARD_PAGES, _CARD_SEQUENCES = 256, 64
_CARD_SHARE = 1 / 3  # of its free memory: `logits` may need as much again


class Engine:
    """Turns prompts into requests, and runs the scheduler's steps until they have their tokens."""

    def __init__(self, network: Network, folder: Path, enforce_eager: bool = False) -> None:
        self.network, self.folder = network, folder
        self.context_limit = network.config.context_limit
        self._page_bytes = max(network.cache_bytes(1, 0), 1)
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
        fitting = variant_for(self._format, self.tokenizer.template, self.network.spec.config)
        return ChatEncoder(self.tokenizer, self.chat_format or fitting)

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

    def pages_to_hold(self, needs: Sequence[int]) -> int:
        """The size of a cache for requests that each need so many pages."""
        pages = min(sum(needs), _POOL_BYTES // self._page_bytes)
        return max(self._card_pages if self.network.platform.is_card else pages, *needs, 0)

    @cached_property
    def _card_pages(self) -> int:
        """Some kernels are compiled for their cache's height, so on a card it is chosen once."""
        fitting = int(room_on_the_card(self.network) * _CARD_SHARE) // self._page_bytes
        return min(max(pages_for(self.context_limit), _FEWEST_CARD_PAGES), fitting)

    def reserve_for(self, needs: Sequence[int]) -> None:
        """Caches for one call's requests. Those that do not fit together take turns."""
        self.reserve(
            self.pages_to_hold(needs),
            _CARD_SEQUENCES if self.network.platform.is_card else len(needs),
        )

    def reserve(self, pages: int, requests: int) -> None:
        """While idle, make each group's caches this large or more. Growing them empties them."""
        first, slots = self.scheduler.groups[0], self.slots_for(requests)
        if pages <= first.pool.size and slots <= first.slots:
            return
        pages, slots = max(pages, first.pool.size), max(slots, first.slots)
        self.scheduler = self._new_scheduler(0, 0)
        self.executor.release()
        with_snapshots = slots + self.snapshots_for(pages)
        size = self.network.cache_bytes(pages + 1, with_snapshots + 1)
        doing = f"a cache of {pages * PAGE_SIZE:,} tokens"
        require_room(self.network, size, doing, "ask for fewer tokens, or use more cards")
        self.executor.allocate(pages, with_snapshots)
        self.scheduler = self._new_scheduler(pages, slots)

    def _new_scheduler(self, pages: int, slots: int) -> Schedulers:
        def of(group: int) -> scheduler.Scheduler:
            snapshots, drafting = None, self.network.spec.drafting
            if self.network.cache_bytes(0, 1):
                spare = range(slots, slots + self.snapshots_for(pages))
                snapshots = Snapshots(spare, partial(self.executor.copy_state, group))
            return scheduler.Scheduler(pages, slots, drafting=drafting, snapshots=snapshots)

        return Schedulers([*map(of, range(self.network.build.data_parallel_size))])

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
        with executor.own_caches(self.pages_to_hold([len(pages)])), executor.naming_faults():
            return torch.cat([executor.logits(executor.forward([c])).cpu() for c in chunks])
