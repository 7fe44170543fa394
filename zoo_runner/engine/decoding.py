"""Run one planned step, and give each request the tokens that it earned."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin.step import Chunk
from zoo_runner.engine.batcher import Batcher
from zoo_runner.engine.request import Request, mask_deadline
from zoo_runner.engine.sampler import logprobs_of
from zoo_runner.execution.worker import Outputs

SCORED_ROWS = 128  # the most of a prompt's logits that are held at once
_NOT_FINITE = "the model's logits are not finite: --validate finds the layer at fault"


class Decoding:
    def __init__(self, executor: Batcher) -> None:
        self._executor = executor
        self._candidates = executor.candidates

    def run(self, chunks: dict[Request, Chunk]) -> None:
        executor = self._executor
        batch, first_rows = executor.batch(
            [(request.group, chunk) for request, chunk in chunks.items()]
        )
        # A request's position p is row offsets[request] + p.
        offsets = {r: row - r.cached for r, row in zip(chunks, first_rows, strict=True)}
        # The rows that predict a token: the last known one's, and the draft's.
        predicting = [(r, p) for r, c in chunks.items() for p in range(r.length - 1, c.end)]
        outputs = executor.run(executor.plan(batch, [offsets[r] + p for r, p in predicting]))
        for request, chunk in chunks.items():
            self._score_prompt(request, outputs.hidden, offsets[request], chunk.end)
        if predicting:
            self._advance([request for request, _ in predicting], outputs)
        for request, chunk in chunks.items():
            # A rejected draft's position stays uncached, so the next step overwrites it.
            request.cached = min(chunk.end, request.length - 1)
        unfinished = {request: chunk for request, chunk in chunks.items() if not request.done}
        if executor.network.spec.drafting and unfinished:
            self._draft(unfinished, offsets, outputs.hidden)

    def _score_prompt(self, request: Request, hidden: Tensor, offset: int, end: int) -> None:
        while request.unscored and (first := request.unscored.start) < end:
            stop = min(first + SCORED_ROWS, request.unscored.stop, end)
            logits = self._executor.logits(hidden[offset + first : offset + stop]).cpu()
            tokens, top = request.tokens[first + 1 : stop + 1], request.sampling.logprobs or 0
            request.prompt_logprobs += (
                scored := logprobs_of(logits, tokens, top, self._candidates)
            )
            if not all(math.isfinite(entry.logprob) for entry in scored):
                request.error = ZooError(_NOT_FINITE)
        request.finish_if_full()

    def _advance(self, owners: list[Request], outputs: Outputs) -> None:
        wanted = [
            row
            for row, r in enumerate(owners)
            if not r.sampler.takes_the_best or r.sampling.logprobs is not None
        ]
        picks, on_host = _download(outputs, wanted)
        advanced, deadline = set(), mask_deadline()
        for row, (request, best) in enumerate(zip(owners, picks, strict=False)):
            if request in advanced:
                # The draft's row stands only if the model then chose that very token itself.
                right = request.tokens[-1] == request.draft
                request.drafted += 1
                request.accepted += right
                if right:
                    request.wait_for_mask(deadline)
                if not (right and request.ready):
                    continue
            if request.done:
                continue
            advanced.add(request)
            try:
                self._append(request, best, on_host.get(row))
            except Exception as error:  # it is this request's alone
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
        """Run the MTP layer on the step's positions, and guess each request's next token."""
        executor = self._executor
        # A rejected draft keeps its row, so that every step has the same shapes.
        shifted = [
            (
                r.group,
                replace(c, token_ids=[*r.tokens[c.start + 1 : c.end + 1], 0][: c.end - c.start]),
            )
            for r, c in chunks.items()
        ]
        batch, first_rows = executor.batch(shifted)
        sources, last_rows = [0] * sum(batch.rows), []
        for (r, chunk), row in zip(chunks.items(), first_rows, strict=True):
            followed = range(offsets[r] + chunk.start, offsets[r] + chunk.end)
            sources[row : row + len(followed)] = followed
            last_rows.append(row + r.cached - chunk.start - 1)
        guesses, _ = _download(executor.run(executor.plan(batch, last_rows, sources), hidden))
        for r, guess in zip(chunks, guesses, strict=False):
            decoding = r.prompt_length <= r.cached == r.length - 1
            r.draft = guess if decoding and r.length + 1 < r.length_limit else None


def _download(
    outputs: Outputs, rows: Sequence[int] = ()
) -> tuple[list[int | None], dict[int, Tensor]]:
    """In one copy: each row's best id, or None if it is not finite; and these rows' logits."""
    _, logits, best = outputs
    assert logits is not None
    assert best is not None
    copied = torch.cat([best, *(logits[row] for row in rows)]).cpu()
    picks = [None if token < 0 else int(token) for token in copied[: len(best)].tolist()]
    return picks, dict(zip(rows, copied[len(best) :].view(-1, logits.shape[1]), strict=True))
