"""Run one planned step, and give each request the tokens that it earned."""

import math
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin.step import Chunk
from zoo_core.runtime.engine.executor import Executor
from zoo_core.runtime.engine.request import Request
from zoo_core.runtime.engine.sampler import logprobs_of

_SCORED_ROWS = 128  # the most of a prompt's logits that are held at once
_NOT_FINITE = "the model's logits are not finite: --validate finds the layer at fault"


class Decoding:
    def __init__(self, executor: Executor, candidates: int) -> None:
        """Only ids below `candidates` are chosen: an embedding can have rows that no token has."""
        self._executor = executor
        self._candidates = candidates

    def run(self, chunks: dict[Request, Chunk]) -> None:
        hidden = self._executor.forward(list(chunks.values()))
        starts = accumulate((len(chunk.token_ids) for chunk in chunks.values()), initial=0)
        # A request's position p is row offsets[request] + p.
        offsets = {r: start - r.cached for r, start in zip(chunks, starts, strict=False)}
        for request, chunk in chunks.items():
            self._score_prompt(request, hidden, offsets[request], chunk.end)
        # The rows that predict a token: the last known one's, and the draft's.
        running = {request: chunk for request, chunk in chunks.items() if not request.done}
        predicting = [(r, p) for r, c in running.items() for p in range(r.length - 1, c.end)]
        if predicting:
            logits = self._executor.logits(hidden[[offsets[r] + p for r, p in predicting]])
            self._advance([request for request, _ in predicting], logits)
        for request, chunk in chunks.items():
            # A rejected draft's position stays uncached, so the next step overwrites it.
            request.cached = min(chunk.end, request.length - 1)
        unfinished = {request: chunk for request, chunk in chunks.items() if not request.done}
        if self._executor.network.spec.drafting and unfinished:
            self._draft(unfinished, offsets, hidden)

    def _score_prompt(self, request: Request, hidden: Tensor, offset: int, end: int) -> None:
        while request.unscored and (first := request.unscored.start) < end:
            stop = min(first + _SCORED_ROWS, request.unscored.stop, end)
            logits = self._executor.logits(hidden[[*range(offset + first, offset + stop)]]).cpu()
            tokens, top = request.tokens[first + 1 : stop + 1], request.sampling.logprobs or 0
            request.prompt_logprobs += (
                scored := logprobs_of(logits, tokens, top, self._candidates)
            )
            if not all(math.isfinite(entry.logprob) for entry in scored):
                request.error = ZooError(_NOT_FINITE)
        request.finish_if_full()

    def _advance(self, owners: list[Request], logits: Tensor) -> None:
        wanted = [
            row
            for row, r in enumerate(owners)
            if not r.sampler.takes_the_best or r.sampling.logprobs is not None
        ]
        on_host: dict[int, Tensor] = {}
        if wanted:  # in one copy for the whole batch
            copied = (logits if len(wanted) == len(owners) else logits[wanted]).cpu()
            on_host = dict(zip(wanted, copied, strict=True))
        advanced = set()
        for row, (request, best) in enumerate(zip(owners, self._best(logits), strict=True)):
            if request in advanced:
                # The draft's row stands only if the model then chose that very token itself.
                right = request.tokens[-1] == request.draft
                request.drafted += 1
                request.accepted += right
                if request.done or not right:
                    continue
            advanced.add(request)
            try:
                self._append(request, best, on_host.get(row))
            except ZooError as error:  # it is this request's alone
                request.error = error

    def _append(self, request: Request, token: int | None, logits: Tensor | None) -> None:
        """`token` is the best. `logits` are given only if the request needs them."""
        if token is None:
            raise ZooError(_NOT_FINITE)
        if logits is not None:
            if not request.sampler.takes_the_best:
                token = request.sampler.choose(logits[: self._candidates].numpy())
            if (top := request.sampling.logprobs) is not None:
                request.logprobs += logprobs_of(logits[None], [token], top, self._candidates)
        request.append(token)

    def _draft(
        self, chunks: dict[Request, Chunk], offsets: dict[Request, int], hidden: Tensor
    ) -> None:
        """Run the MTP layer on the positions that stood, and guess each request's next token."""
        shifted = [
            replace(c, token_ids=r.tokens[c.start + 1 : r.cached + 1]) for r, c in chunks.items()
        ]
        rows = [offsets[r] + p for r, c in chunks.items() for p in range(c.start, r.cached)]
        drafted = self._executor.draft(shifted, hidden[rows])
        last_rows = [end - 1 for end in accumulate(len(chunk.token_ids) for chunk in shifted)]
        guesses = self._best(self._executor.logits(drafted[last_rows], "draft_head"))
        for r, guess in zip(chunks, guesses, strict=True):
            decoding = r.prompt_length <= r.cached == r.length - 1
            r.draft = guess if decoding and r.length + 1 < r.length_limit else None

    def _best(self, logits: Tensor) -> list[int | None]:
        """None for a row that is not finite."""
        picked = self._executor.network.runner.pick(logits, self._candidates).flatten().tolist()
        finite = logits.sum(1).isfinite().tolist()
        return [token if sound else None for token, sound in zip(picked, finite, strict=True)]
