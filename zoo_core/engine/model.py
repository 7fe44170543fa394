"""What `zoo_core.load` returns."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from zoo_core.arguments import whole_number
from zoo_core.checkpoint.files import stop_ids
from zoo_core.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_core.engine.executor import Executor
from zoo_core.engine.sampling import Sampling
from zoo_core.engine.scheduler import STEP_TOKENS, FinishReason, Request, Scheduler
from zoo_core.errors import ZooError
from zoo_core.network import Network
from zoo_core.step import Chunk, pages_for

Prompt = str | Sequence[int]

_POOL_BYTES = 2 * 2**30  # past this, prompts take turns


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The new tokens, with the stop token if one ended them."""
    text: str | None
    """None if the checkpoint has no tokenizer."""
    finish_reason: FinishReason
    drafted: int = 0
    accepted: int = 0
    """With MTP: how many drafts were checked, and how many of them were right."""


class Model:
    def __init__(self, network: Network, folder: Path) -> None:
        self._network = network
        self._folder = folder
        self._stop_ids = stop_ids(folder)
        self._executor = Executor(network, network.open(folder))
        self._one_call_at_a_time = threading.Lock()

    @property
    def platform(self) -> str:
        return self._network.platform.name

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self._folder) if has_tokenizer(self._folder) else None

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """[tokens, vocabulary] in FP32, on the CPU."""
        tokens = self._checked(token_ids)
        pages = range(pages_for(len(tokens)))
        starts = range(0, len(tokens), STEP_TOKENS)
        chunks = [Chunk(tokens[start : start + STEP_TOKENS], start, pages) for start in starts]
        with self._one_call_at_a_time:
            executor = self._executor
            executor.ensure_room(len(pages), 1)
            pieces = [executor.logits(executor.forward([chunk])).cpu() for chunk in chunks]
        return torch.cat(pieces)

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 16,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        chat: bool = False,
        on_text: Callable[[int, str], None] | None = None,
    ) -> list[Completion]:
        """Complete texts or id lists, as one batch.

        With `chat`, each text is a user's turn in the checkpoint's chat template. `on_text` gets
        a prompt's index and each new piece of its text, and never half a character.
        """
        sampling = Sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            ignore_eos=ignore_eos,
        )
        listed = [prompts] if isinstance(prompts, str) else prompts
        requests = [self._request(self._encode(prompt, chat), sampling) for prompt in listed]
        streams = {request: _TextStream(index) for index, request in enumerate(requests)}
        with self._one_call_at_a_time:
            scheduler = self._scheduler_for(requests)
            while scheduler.busy:
                for request in scheduler.step():
                    if on_text:
                        streams[request].send(self._text(request) or "", request, on_text)
        return [
            Completion(
                request.new_tokens,
                self._text(request),
                request.finish_reason or "length",
                request.drafted,
                request.accepted,
            )
            for request in requests
        ]

    def _scheduler_for(self, requests: list[Request]) -> Scheduler:
        needs = [pages_for(request.length_limit) for request in requests]
        affordable = _POOL_BYTES // max(self._network.cache_bytes(1, 0), 1)
        slots = min(len(requests), max(1, _POOL_BYTES // max(self._network.cache_bytes(0, 1), 1)))
        self._executor.ensure_room(max([min(sum(needs), affordable), *needs]), slots)
        vocabulary = self._network.config.vocab_size
        candidates = min(self._tokenizer.size, vocabulary) if self._tokenizer else vocabulary
        scheduler = Scheduler(self._executor, self._stop_ids, candidates)
        for request in requests:
            scheduler.add(request)
        return scheduler

    def _request(self, prompt: list[int], sampling: Sampling) -> Request:
        limit = min(len(prompt) + sampling.max_tokens, self._network.config.context_limit)
        return Request(prompt, sampling, limit)

    def _encode(self, prompt: Prompt, chat: bool) -> list[int]:
        if not isinstance(prompt, str):
            return self._checked(prompt)
        if self._tokenizer is None:
            raise ZooError(f"{self._folder} has no tokenizer.json, so it takes only token ids")
        return self._checked(self._tokenizer.encode(prompt, chat=chat))

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        if isinstance(token_ids, str | bytes) or not isinstance(token_ids, Iterable):
            raise ZooError(f"expected a list of token ids, not {token_ids!r}")
        config = self._network.config
        tokens = [whole_number("a token id", t, 0, config.vocab_size - 1) for t in token_ids]
        if not tokens:
            raise ZooError("the prompt is empty")
        if len(tokens) > config.context_limit:
            raise ZooError(
                f"the prompt has {len(tokens)} tokens, "
                f"past the model's context limit of {config.context_limit}"
            )
        return tokens

    def _text(self, request: Request) -> str | None:
        if self._tokenizer is None:
            return None
        spoken = request.new_tokens[:-1] if request.finish_reason == "stop" else request.new_tokens
        return self._tokenizer.decode(spoken)


@dataclass
class _TextStream:
    index: int
    sent: int = 0

    def send(self, text: str, request: Request, on_text: Callable[[int, str], None]) -> None:
        # The next token may complete a character whose first bytes decode as U+FFFD.
        settled = text if request.finish_reason else text.rstrip("\ufffd")
        if len(settled) > self.sent:
            on_text(self.index, settled[self.sent :])
            self.sent = len(settled)
