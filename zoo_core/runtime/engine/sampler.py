"""Choose a request's next token on the host, in vLLM's order, without sorting the vocabulary."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch

from zoo_core.runtime.chat.grammar import Grammar
from zoo_core.runtime.engine.sampling import Logprobs, Sampling

_HOPELESS = -80.0  # no noise lets so low a score win, and lower ones make `exp` slow


class Sampler:
    """One for each request, so that its tokens do not depend on what runs beside it."""

    def __init__(
        self, sampling: Sampling, prompt: Sequence[int], grammar: Grammar | None = None
    ) -> None:
        self._sampling, self.grammar = sampling, grammar
        self._generator = torch.Generator()
        if sampling.seed is None:
            self._generator.seed()
        else:
            self._generator.manual_seed(sampling.seed)
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._counts: Counter[int] = Counter()
        penalties = sampling.presence_penalty or sampling.frequency_penalty or self._seen
        self._adjusts = bool(penalties or sampling.logit_bias or grammar)
        self.takes_the_best = sampling.temperature == 0 and not self._adjusts
        """Whether the device's pick is the choice, so that no logits need come to the host."""

    def choose(self, logits: np.ndarray) -> int:
        """`logits` is [candidates], and is left as it is."""
        scores = self._adjusted(logits) if self._adjusts else logits
        token = int(scores.argmax()) if self._sampling.temperature == 0 else self._draw(scores)
        self._counts[token] += 1
        if self._seen:
            self._seen.add(token)
        if self.grammar:
            self.grammar.advance(token)
        return token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling, scores = self._sampling, logits.copy()
        for token, bias in sampling.logit_bias.items():
            if token < len(scores):
                scores[token] += bias
        # The repetition penalty counts the prompt's tokens too, and the other two do not.
        seen = np.fromiter(self._seen, int)
        seen, penalty = seen[seen < len(scores)], sampling.repetition_penalty
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
        new, counts = np.fromiter(self._counts, int), np.fromiter(self._counts.values(), int)
        scores[new] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        if self.grammar:
            scores[~self.grammar.allowed(len(scores))] = -np.inf
        return scores

    def _draw(self, scores: np.ndarray) -> int:
        """Temperature, then min-p, top-k and top-p.

        As in `torch.multinomial`, each id's weight is divided by exponential noise of its own, and
        the largest wins. So rounding changes the choice only if the race itself is a near-tie.
        """
        sampling = self._sampling
        bits = (
            torch.empty(len(scores), dtype=torch.int64).random_(generator=self._generator).numpy()
        )
        ids = _top_k(scores, sampling.top_k)
        if ids is not None:
            scores, bits = scores[ids], bits[ids]
        weights = scores - scores.max()
        with np.errstate(over="ignore"):
            weights /= min(max(sampling.temperature, 1e-30), 1e30)  # within FP32's range
        np.exp(np.maximum(weights, _HOPELESS, out=weights), out=weights)
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        winner = _Race(weights, bits).winner_within(sampling.top_p)
        return winner if ids is None else int(ids[winner])


def _top_k(scores: np.ndarray, count: int) -> np.ndarray | None:
    """The ids of the best scores, in order of id, or None for all. A tie goes to the lower id."""
    if not 0 < count < len(scores):
        return None
    least = np.partition(scores, -count)[-count]
    ids = np.flatnonzero(scores >= least)
    tied = np.flatnonzero(scores[ids] == least)
    return np.delete(ids, tied[len(tied) - (len(ids) - count) :])


class _Race:
    """An id's speed is `weight / -log(1 - u)`. Its uniform `u` is its lowest 53 random bits."""

    def __init__(self, weights: np.ndarray, bits: np.ndarray) -> None:
        self._weights, self._bits = weights, np.bitwise_and(bits, 2**53 - 1, out=bits)
        # No speed is above `weight / u`, so only the few ids that might win need a logarithm.
        self._bounds = self._bits.astype(np.float32)
        self._bounds *= 2.0**-53
        np.divide(weights, self._bounds, out=self._bounds)

    def winner_within(self, top_p: float) -> int:
        """While the winner lies past `top_p`, race again among the ids that are likelier."""
        weights, winner = self._weights, self._winner()
        if top_p == 1:
            return winner
        limit = top_p * weights.sum()
        while True:
            likelier = weights > weights[winner]
            likelier[:winner] |= weights[:winner] == weights[winner]
            if not likelier.any() or (weights * likelier).sum() < limit:
                return winner
            self._bounds *= likelier
            winner = self._winner()

    def _winner(self) -> int:
        favourite = self._bounds.argmax()
        to_beat = min(self._speeds(np.array([favourite]))[0], self._bounds[favourite])
        rivals = np.flatnonzero(self._bounds >= np.float32(to_beat))
        return int(rivals[self._speeds(rivals).argmax()])

    def _speeds(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._weights[ids] / -np.log1p(self._bits[ids] * -(2.0**-53)))


def logprobs_of(
    logits: torch.Tensor, tokens: Sequence[int], top: int, candidates: int
) -> list[Logprobs]:
    """For each row of [rows, vocabulary] logits, its token's, and the `top` likeliest."""
    totals = logits[:, :candidates].logsumexp(1, keepdim=True)
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None]) - totals
    values, ids = logits[:, :candidates].topk(min(top, candidates))
    rows = zip(chosen.flatten().tolist(), ids.tolist(), (values - totals).tolist(), strict=True)
    return [Logprobs(own, dict(zip(*best, strict=True))) for own, *best in rows]
