"""Batch requests into steps: admit them as pages allow, and prefill long prompts in chunks."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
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

    def __post_init__(self) -> None:
        self.generator = self.sampling.new_generator()
        if self.length >= self.length_limit:
            self.finish_reason = "length"

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.new_tokens)

    def next_chunk(self, most: int) -> Chunk:
        tokens = (self.prompt + self.new_tokens)[self.cached : self.cached + most]
        return Chunk(tokens, self.cached, self.pages)


class Scheduler:
    def __init__(self, executor: Executor, stop_ids: Collection[int], candidates: int) -> None:
        """Only ids below `candidates` are chosen: an embedding can have rows that no token has."""
        self._executor = executor
        self._stop_ids = stop_ids
        self._candidates = candidates
        self._free_pages = list(range(executor.pages))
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
        ends = accumulate(len(chunk.token_ids) for chunk in chunks.values())
        last_rows = {
            request: end - 1
            for (request, chunk), end in zip(chunks.items(), ends, strict=True)
            if chunk.end == request.length
        }
        logits = self._executor.forward(list(chunks.values()), list(last_rows.values()))
        for request, chunk in chunks.items():
            request.cached = chunk.end
        advanced = list(last_rows)
        for request, token in zip(advanced, self._choose(advanced, logits), strict=True):
            self._append(request, token)
        return advanced

    def _admit(self) -> None:
        while self._waiting:
            needed = pages_for(self._waiting[0].length_limit)
            if needed > len(self._free_pages):
                return
            request = self._waiting.popleft()
            request.pages = [self._free_pages.pop() for _ in range(needed)]
            self._running.append(request)

    def _choose(self, requests: list[Request], logits: torch.Tensor) -> list[int]:
        if not requests:
            return []
        if not logits.isfinite().all():
            raise ZooError("the model's logits are not finite: --validate finds the layer at fault")
        best = self._executor.network.runner.pick(logits, self._candidates).flatten().tolist()
        return [
            token
            if request.sampling.greedy
            else request.sampling.draw(row[: self._candidates].cpu(), request.generator)
            for request, row, token in zip(requests, logits, best, strict=True)
        ]

    def _append(self, request: Request, token: int) -> None:
        request.new_tokens.append(token)
        if token in self._stop_ids and not request.sampling.ignore_eos:
            request.finish_reason = "stop"
        elif request.length >= request.length_limit:
            request.finish_reason = "length"
        if request.finish_reason:
            self._running.remove(request)
            self._free_pages += request.pages
