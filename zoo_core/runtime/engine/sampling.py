"""How the next token is chosen."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from zoo_core.errors import ZooError
from zoo_core.host.arguments import checked_seed, whole_number

MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before temperature, top-k and top-p."""

    logprob: float
    """The chosen token's."""
    top: dict[int, float]
    """The likeliest tokens' by id, best first."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    logprobs: int | None = None

    def __post_init__(self) -> None:
        whole_number("max_tokens", self.max_tokens, 1)
        whole_number("top_k", self.top_k, 0)
        if self.logprobs is not None:
            whole_number("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        if not isinstance(self.stop, Sequence) or not all(
            isinstance(stop, str) and stop for stop in self.stop
        ):
            raise ZooError(f"stop must be strings that are not empty, not {self.stop!r}")
        if self.seed is not None:
            checked_seed(self.seed)
        if not (isinstance(self.temperature, int | float) and 0 <= self.temperature < math.inf):
            raise ZooError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not (isinstance(self.top_p, int | float) and 0 < self.top_p <= 1):
            raise ZooError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def new_generator(self) -> torch.Generator:
        """One for each request, so that its tokens do not depend on what runs beside it."""
        generator = torch.Generator()
        if self.seed is None:
            generator.seed()
        else:
            generator.manual_seed(self.seed)
        return generator

    def draw(self, logits: torch.Tensor, generator: torch.Generator) -> int:
        """Temperature, then top-k, then top-p, in transformers' order."""
        scores, ids = logits.double().sort(descending=True, stable=True)
        scores = scores[: self.top_k or None]
        probabilities = ((scores - scores[0]) / self.temperature).softmax(0)
        mass_before = probabilities.cumsum(0) - probabilities
        probabilities[mass_before >= self.top_p] = 0
        # Drawn in id order: rounding can swap the ranks of two near-equal tokens.
        by_id = torch.zeros(len(logits), dtype=torch.float64)
        by_id[ids[: len(scores)]] = probabilities
        return int(torch.multinomial(by_id, 1, generator=generator))

    def logprobs_of(self, logits: torch.Tensor, token: int) -> Logprobs:
        logprobs = logits.log_softmax(0)
        values, ids = logprobs.topk(min(self.logprobs or 0, len(logits)))
        return Logprobs(
            float(logprobs[token]), dict(zip(ids.tolist(), values.tolist(), strict=True))
        )
