"""Send the twin through the engine, and hold what it generates to transformers.

The other runs build their own steps. This one has the scheduler's: padded and replayed as on a
card, preempted, resumed from the prefix cache, and with drafts that are accepted and rejected.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from zoo_core.errors import ZooError, first_line
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.step import PAGE_SIZE, Chunk, pages_for
from zoo_core.reference import Reference
from zoo_runner.engine.engine import Engine
from zoo_runner.engine.memory import CacheSize
from zoo_runner.engine.model import Model
from zoo_runner.engine.request import Request
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Outputs
from zoo_runner.validation.judging.judge import located
from zoo_runner.validation.judging.metrics import FP32_LOGIT_LIMIT
from zoo_runner.validation.judging.selections import has_a_tie
from zoo_runner.validation.report import Check, EngineRun

_NEW_TOKENS, _TOP_LOGPROBS, _MOST_STEPS = 12, 5, 500
_CARD_BYTES = 64 * 10**9
_POOL_BYTES, _STATE_BYTES = 2**29, 2**26  # of the twin's caches
_FREE_PAGES, _MOST_SLOTS, _SNAPSHOTS = 16, 300, 8

Drafts = dict[int, tuple[int, Tensor]]
"""By the position that each guesses: the token, and the logits that it came from."""


class _DrivenEngine(Engine):
    """Its caches are as the check sets them, and most of its drafts are made right."""

    def __init__(self, network: Network, folder: Path) -> None:
        super().__init__(network, folder)
        self.executor.pads = True
        self.requests: dict[Request, Drafts] = {}
        self.known_texts: list[list[int]] = []
        self.steps, self._latest_logits = 0, torch.empty(0)
        self.executor.run = partial(self._keep_logits, self.executor.run)  # type: ignore[method-assign]

    def _keep_logits(self, run: Callable[..., Outputs], *arguments: object) -> Outputs:
        outputs = run(*arguments)
        if outputs.logits is not None and self.network.spec.drafting:
            self._latest_logits = outputs.logits.cpu().clone()
        return outputs

    def reserve_for(self, needs: Sequence[int]) -> None:
        """`generate` would make room for every request."""

    def resize(self, pages: int, slots: int) -> None:
        self._grow(CacheSize(pages, slots, _SNAPSHOTS if self.network.cache_bytes(0, 1) else 0))

    def draft_logits(self, tokens: list[int]) -> Tensor:
        """As `logits`, of the MTP layer. The text must fit one step."""
        pages, executor = range(pages_for(len(tokens))), self.executor
        with executor.own_caches(self.memory.for_call([len(pages)]).pages):
            hidden = executor.forward([Chunk(tokens[:-1], 0, pages)])
            drafted = executor.draft([Chunk(tokens[1:], 0, pages)], hidden)
            return executor.logits(drafted, "draft_head").cpu()

    def step(self) -> list[Request]:
        self.steps += 1
        if self.steps > _MOST_STEPS:
            raise ZooError(f"the requests have not finished after {_MOST_STEPS} steps")
        for request in (ran := super().step()):
            self.requests.setdefault(request, {})
        # The step's last pass was the MTP layer's, with a row for each unfinished request.
        for request, logits in zip(
            (r for r in ran if not r.done), self._latest_logits, strict=False
        ):
            if request.draft is not None:
                self.requests[request][length := request.length] = request.draft, logits
                # Random weights never guess right.
                known = (text for text in self.known_texts if text[:length] == request.tokens)
                if length % 3 and (right := next(known, [])[length:]):
                    request.draft = right[0]
        return ran


@dataclass
class Generation:
    """What the engine generated in each of a few calls, by the call's description."""

    engine: _DrivenEngine
    calls: dict[str, dict[Request, Drafts]] = field(default_factory=dict)
    failure: Check | None = None
    replayed_steps: int = 0
    preemptions: int = 0

    @classmethod
    def of(cls, twin: Network, folder: Path, model: Network, seed: int) -> "Generation":
        generation = cls(_DrivenEngine(twin, folder))
        try:
            generation._run(model, seed)
        except Exception as error:  # a user's request would end with it
            cause = first_line(error).partition(": --validate")[0]  # which is running already
            detail = f"{type(error).__name__}: {cause}"
            generation.failure = replace(_check([*generation.calls][-1]), detail=detail)
        return generation

    def _run(self, model: Network, seed: int) -> None:
        engine, config = self.engine, self.engine.network.config
        room = max(1, config.context_limit - _NEW_TOKENS)
        # Two of them decode across a page's edge. The shortest takes page 0, so it shows a write.
        lengths = [min(length, room) for length in (5, PAGE_SIZE - 6, 2 * PAGE_SIZE - 6)]
        prompts = random_tokens(lengths, config.vocab_size, seed)
        pages = sum(map(pages_for, lengths))
        engine.resize(pages + 1, len(prompts))
        short, middle, long = engine.known_texts = self._generate("in a full cache", prompts)
        # A new prompt takes every page, so the long one's prefix must be gone when it returns.
        filling = random_tokens([min(pages * PAGE_SIZE + 1, room)], config.vocab_size, seed + 1)
        self._generate("with every page", filling, new_tokens=1)
        self._generate("after its prefix was evicted", [long[:-4][:room]], new_tokens=4)
        self._use_the_top_of_a_card(model)
        self._generate("at the top of a card's cache", prompts)
        # The last has the long one's second page after another first page.
        prefixed = [long[:-4], long[:PAGE_SIZE] + short, middle[:PAGE_SIZE] + long[PAGE_SIZE:-4]]
        self._generate("from the prefix cache", [p[:room] for p in prefixed], new_tokens=4)
        self._generate("without logprobs", prompts[:2], top=None)
        self._count()

    def _use_the_top_of_a_card(self, model: Network) -> None:
        """Other requests seem to hold all but the last pages. Slots go from the top down anyway."""
        engine, twin = self.engine, self.engine.network
        pages = min(
            _CARD_BYTES // max(1, model.cache_bytes(1, 0)),
            _POOL_BYTES // max(_FREE_PAGES, twin.cache_bytes(1, 0)),
            2**16,
        )
        slots = min(_MOST_SLOTS, _STATE_BYTES // max(1, twin.cache_bytes(0, 1)))
        self._count()
        engine.resize(max(pages, _FREE_PAGES), max(slots, 4))
        pool = engine.scheduler.groups[0].pool
        pool.take(pool.size - _FREE_PAGES)

    def _count(self) -> None:
        self.replayed_steps += self.engine.executor.graph_runner.replayed
        self.preemptions += self.engine.scheduler.preemptions

    def _generate(
        self,
        name: str,
        prompts: list[list[int]],
        new_tokens: int = _NEW_TOKENS,
        top: int | None = _TOP_LOGPROBS,
    ) -> list[list[int]]:
        self.engine.requests = self.calls[name] = {}
        done = Model(self.engine).generate(prompts, new_tokens, ignore_eos=True, logprobs=top)
        texts = [prompt + own.token_ids for prompt, own in zip(prompts, done, strict=True)]
        wanted = [min(len(p) + new_tokens, self.engine.context_limit) for p in prompts]
        if (lengths := [*map(len, texts)]) != wanted:
            raise ZooError(f"the texts have {lengths} tokens, not {wanted}")
        return texts

    @property
    def _requests(self) -> list[Request]:
        return [request for requests in self.calls.values() for request in requests]

    def texts(self) -> list[list[int]]:
        """For the reference to run. A text that starts another needs no run of its own."""
        texts: list[list[int]] = []
        for tokens in sorted((request.tokens for request in self._requests), key=len, reverse=True):
            if not any(text[: len(tokens)] == tokens for text in texts):
                texts.append(tokens)
        return texts

    def summary(self) -> EngineRun:
        accepted = sum(request.accepted for request in self._requests)
        return EngineRun(
            steps=self.engine.steps,
            replayed_steps=self.replayed_steps,
            preemptions=self.preemptions,
            cached_tokens=sum(request.reused for request in self._requests),
            accepted_drafts=accepted,
            rejected_drafts=sum(request.drafted for request in self._requests) - accepted,
        )

    def checks(self, reference: Reference) -> Iterator[Check]:
        texts = self.texts()
        starts = [*accumulate(map(len, texts), initial=0)]
        for name, requests in self.calls.items():
            errors, tokens = [], []
            for number, (request, drafts) in enumerate(requests.items()):
                first = starts[[text[: request.length] for text in texts].index(request.tokens)]
                rows = slice(first, first + request.length)
                drafted = reference.draft.logits[rows] if reference.draft else None
                own = _errors(request, reference.logits[rows], drafts, drafted)
                # Either side of a tie among experts or keys is right. The twin's other runs have
                # proved the plain forward pass, which takes the same side as the engine.
                if not own.max() <= FP32_LOGIT_LIMIT and has_a_tie(reference, rows):
                    plain = self.engine.draft_logits(request.tokens) if drafts else None
                    own = _errors(request, self.engine.logits(request.tokens), drafts, plain)
                errors.append(own)
                tokens += [(number, at) for at in range(request.prompt_length, request.length)]
            found = torch.cat(errors)
            check = replace(_check(name), error=float(found.max()), rows=len(found))
            yield replace(check, **located(found, FP32_LOGIT_LIMIT, tokens))


def _check(name: str) -> Check:
    return Check(
        layer=None,
        stage="generate",
        metric=f"the error {name}",
        error=torch.inf,
        limit=FP32_LOGIT_LIMIT,
        rows=0,
        twin="engine",
    )


def _errors(
    request: Request, logits: Tensor, drafts: Drafts, draft_logits: Tensor | None
) -> Tensor:
    """For each new token, relative to the largest logit: how far it and its draft are behind the
    best, and how far its log-probabilities and its draft's logits are from the reference's.
    """
    errors = []
    for number, position in enumerate(range(request.prompt_length, request.length)):
        row, token = logits[position - 1], request.tokens[position]
        found = [row.max() - row[token]]
        if request.sampling.logprobs is not None:
            reported, logprobs = request.logprobs[number], row.log_softmax(0)
            pairs = (token, reported.logprob), *reported.top.items()
            found += [(logprobs[id] - logprob).abs() for id, logprob in pairs]
        if draft_logits is not None and position in drafts:
            (draft, ours), right = drafts[position], draft_logits[position - 2]
            found += [right.max() - right[draft], (ours[: len(right)] - right).abs().max()]
        errors.append(torch.stack(found).max() / row.abs().max())
    return torch.stack(errors).nan_to_num(torch.inf)
