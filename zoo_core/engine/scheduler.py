"""Batch requests into steps: admit them as pages allow, and prefill long prompts in chunks."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Literal

import torch

from zoo_core.engine.executor import Executor
from zoo_core.engine.sampling import Sampling
from zoo_core.errors import ZooError
from zoo_core.step import Chunk, pages_for

STEP_TOKENS = 512  # bounds a step's activations

FinishReason = Literal["stop", "length"]


@dataclass(eq=False)
class Request:
    prompt: list[int]
    sampling: Sampling
    length_limit: int  # of the prompt and the new tokens together
    new_tokens: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    slot: int = 0
    draft: int | None = None  # a guess at the next token, which the next step runs as well
    drafted: int = 0
    accepted: int = 0

    def __post_init__(self) -> None:
        self.generator = self.sampling.new_generator()
        if self.length >= self.length_limit:
            self.finish_reason = "length"

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new_tokens)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.new_tokens

    def next_chunk(self, most: int) -> Chunk:
        guessed = self.tokens + ([] if self.draft is None else [self.draft])
        return Chunk(guessed[self.cached : self.cached + most], self.cached, self.pages, self.slot)


class Scheduler:
    def __init__(self, executor: Executor, stop_ids: Collection[int], candidates: int) -> None:
        """Only ids below `candidates` are chosen: an embedding can have rows that no token has."""
        self._executor = executor
        self._stop_ids = stop_ids
        self._candidates = candidates
        self._free_pages = list(range(executor.pages))
        self._free_slots = list(range(executor.slots))
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []

    def add(self, request: Request) -> None:
        if not request.finish_reason:
            self._waiting.append(request)

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._running)

    def step(self) -> list[Request]:
        """Run one step. Returns the requests that gained a token."""
        self._admit()
        chunks: dict[Request, Chunk] = {}
        room = STEP_TOKENS
        for request in self._running:
            if room:
                chunks[request] = request.next_chunk(room)
                room -= len(chunks[request].token_ids)
        hidden = self._executor.forward(list(chunks.values()))
        starts = accumulate((len(chunk.token_ids) for chunk in chunks.values()), initial=0)
        # A request's position p is row offsets[request] + p.
        offsets = {r: start - r.cached for r, start in zip(chunks, starts, strict=False)}
        # The rows that predict a token: the last known one's, and the draft's.
        predicting = [(r, p) for r, chunk in chunks.items() for p in range(r.length - 1, chunk.end)]
        if predicting:
            logits = self._executor.logits(hidden[[offsets[r] + p for r, p in predicting]])
            self._advance(predicting, logits)
        for request, chunk in chunks.items():
            # A rejected draft's position stays uncached, so the next step overwrites it.
            request.cached = min(chunk.end, request.length - 1)
        if self._executor.network.spec.drafting:
            self._draft({r: c for r, c in chunks.items() if not r.finish_reason}, offsets, hidden)
        return list(dict.fromkeys(request for request, _ in predicting))

    def _advance(self, predicting: list[tuple[Request, int]], logits: torch.Tensor) -> None:
        advanced = set()
        for (request, _), row, token in zip(predicting, logits, self._best(logits), strict=True):
            if request in advanced:
                # The draft's row stands only if the model then chose that very token itself.
                right = request.new_tokens[-1] == request.draft
                request.drafted += 1
                request.accepted += right
                if request.finish_reason or not right:
                    continue
            advanced.add(request)
            if not request.sampling.greedy:
                token = request.sampling.draw(row[: self._candidates].cpu(), request.generator)
            self._append(request, token)

    def _draft(
        self, chunks: dict[Request, Chunk], offsets: dict[Request, int], hidden: torch.Tensor
    ) -> None:
        """Run the MTP layer on the positions that stood, and guess each request's next token."""
        if not chunks:
            return
        shifted = [
            replace(c, token_ids=r.tokens[c.start + 1 : r.cached + 1]) for r, c in chunks.items()
        ]
        rows = [offsets[r] + p for r, c in chunks.items() for p in range(c.start, r.cached)]
        drafted = self._executor.draft(shifted, hidden[rows])
        last_rows = [end - 1 for end in accumulate(len(chunk.token_ids) for chunk in shifted)]
        guesses = self._best(self._executor.logits(drafted[last_rows], "draft_head"))
        for request, guess in zip(chunks, guesses, strict=True):
            useful = request.new_tokens and request.length + 1 < request.length_limit
            request.draft = guess if useful else None

    def _admit(self) -> None:
        while self._waiting:
            needed = pages_for(self._waiting[0].length_limit)
            if needed > len(self._free_pages) or not self._free_slots:
                return
            request = self._waiting.popleft()
            request.pages = [self._free_pages.pop() for _ in range(needed)]
            request.slot = self._free_slots.pop()
            self._running.append(request)

    def _best(self, logits: torch.Tensor) -> list[int]:
        if not logits.isfinite().all():
            raise ZooError("the model's logits are not finite: --validate finds the layer at fault")
        return self._executor.network.runner.pick(logits, self._candidates).flatten().tolist()

    def _append(self, request: Request, token: int) -> None:
        request.new_tokens.append(token)
        if token in self._stop_ids and not request.sampling.ignore_eos:
            request.finish_reason = "stop"
        elif request.length >= request.length_limit:
            request.finish_reason = "length"
        if request.finish_reason:
            self._running.remove(request)
            self._free_pages += request.pages
            self._free_slots.append(request.slot)
