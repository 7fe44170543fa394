"""Choose a request's next token on the host, in vLLM's order, without sorting the vocabulary."""

import random
from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np
import torch

from zoo_runner.chat.grammar import Grammar
from zoo_runner.engine.sampling import Logprobs, Sampling

_MIN_SCORE = -80.0  # no noise lets so low a score be drawn, and lower ones make `exp` slow
_BLOCK = 512
_random = random.Random()


class Sampler:
    """One for each request, so that its tokens do not depend on what runs beside it."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        grammar: Grammar | None = None,
        stop_ids: Collection[int] = (),
        choice: int = 0,
    ) -> None:
        """As in vLLM, each `choice` of a prompt has the next seed."""
        self._sampling, self._grammar, self._stop_ids = sampling, grammar, stop_ids
        seed = sampling.seed
        self._generator = None if seed is None else torch.Generator().manual_seed(seed + choice)
        self._prompt, self._bias = prompt, sampling.bias_vector
        self._seen: np.ndarray | None = None
        self._counts: Counter[int] = Counter()
        self._tokens_until_stops = sampling.min_tokens
        penalties = sampling.presence_penalty or sampling.frequency_penalty
        penalties = penalties or sampling.repetition_penalty != 1
        self._adjusts = bool(penalties or sampling.logit_bias or sampling.min_tokens or grammar)
        self.takes_the_best = sampling.temperature == 0 and not self._adjusts
        """Whether the device's pick is the choice, so that no logits need come to the host."""

    def choose(self, logits: np.ndarray) -> int:
        """`logits` is [candidates], and is left as it is."""
        scores = self._adjusted(logits) if self._adjusts else logits
        token = int(scores.argmax()) if self._sampling.temperature == 0 else self._draw(scores)
        self._counts[token] += 1
        self._tokens_until_stops -= 1
        if self._seen is not None:
            self._seen[token] = True
        if self._grammar:
            self._grammar.advance(token)
        return token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling, scores = self._sampling, logits.copy()
        scores[: len(self._bias)] += self._bias[: len(scores)]
        # The repetition penalty counts the prompt's tokens too, and the other two do not.
        if (penalty := sampling.repetition_penalty) != 1:
            if self._seen is None:
                self._seen = _mask_of(self._prompt, len(scores))
            own = scores[seen := np.flatnonzero(self._seen)]
            scores[seen] = np.where(own > 0, own / penalty, own * penalty)
        new, counts = np.fromiter(self._counts, int), np.fromiter(self._counts.values(), int)
        scores[new] -= sampling.frequency_penalty * counts + sampling.presence_penalty
        if self._grammar:
            scores[~self._grammar.allowed(len(scores))] = -np.inf
        if self._tokens_until_stops > 0:
            unstopped = np.where(_mask_of(self._stop_ids, len(scores)), -np.inf, scores)
            return unstopped if unstopped.max() > -np.inf else scores  # a grammar may have to end
        return scores

    def _draw(self, scores: np.ndarray) -> int:
        """Temperature, then min-p, top-k and top-p."""
        sampling, size = self._sampling, len(scores)
        ids = _top_k(scores, sampling.top_k)
        scores = scores[ids]
        weights = scores - scores.max()
        with np.errstate(over="ignore"):
            weights /= min(max(sampling.temperature, 1e-30), 1e30)  # within FP32's range
        np.exp(np.maximum(weights, _MIN_SCORE, out=weights), out=weights)
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        if self._generator:
            method: _Method = _ExponentialSampling(weights, self._bits(size)[ids])
        else:
            method = _InverseCdf(weights)
        drawn = _within_top_p(weights, method, sampling.top_p)
        return drawn if isinstance(ids, slice) else int(ids[drawn])

    def _bits(self, count: int) -> np.ndarray:
        return torch.empty(count, dtype=torch.int64).random_(generator=self._generator).numpy()


def _mask_of(ids: Collection[int], size: int) -> np.ndarray:
    mask, given = np.zeros(size, bool), np.fromiter(ids, int)
    mask[given[given < size]] = True
    return mask


def _top_k(scores: np.ndarray, count: int) -> np.ndarray | slice:
    """The ids of the best scores, in order of id. A tie goes to the lower id."""
    if not 0 < count < len(scores):
        return slice(None)
    least = np.partition(scores, -count)[-count]
    ids = np.flatnonzero(scores >= least)
    tied = np.flatnonzero(scores[ids] == least)
    return np.delete(ids, tied[len(tied) - (len(ids) - count) :])


def _within_top_p(weights: np.ndarray, method: "_Method", top_p: float) -> int:
    """While the id that is drawn lies past `top_p`, draw again among the ids that are likelier."""
    drawn = method.draw()
    if top_p == 1:
        return drawn
    limit = top_p * weights.sum()
    while True:
        likelier = weights > weights[drawn]
        likelier[:drawn] |= weights[:drawn] == weights[drawn]
        if not likelier.any() or (weights * likelier).sum() < limit:
            return drawn
        method.keep(likelier)
        drawn = method.draw()


class _InverseCdf:
    """The cheap draw, by cumulative weights: first a block of ids, and then one id in it."""

    def __init__(self, weights: np.ndarray) -> None:
        self._weights = weights

    def keep(self, chosen: np.ndarray) -> None:
        self._weights = self._weights * chosen

    def draw(self) -> int:
        starts = range(0, len(self._weights), _BLOCK)
        (start,) = _random.choices(starts, np.add.reduceat(self._weights, starts).tolist())
        block = self._weights[start : start + _BLOCK].tolist()
        return start + _random.choices(range(len(block)), block)[0]


class _ExponentialSampling:
    """The draw of `torch.multinomial`, for a request with a seed. It needs noise for every id.

    It takes the id with the largest ratio `weight / -log(1 - u)`, where `u` is the id's lowest 53
    random bits as a fraction. So a change of rounding alters the draw only in a near-tie.
    """

    def __init__(self, weights: np.ndarray, bits: np.ndarray) -> None:
        self._weights, self._bits = weights, np.bitwise_and(bits, 2**53 - 1, out=bits)
        # No ratio is above `weight / u`, so only the ids with high bounds need a logarithm.
        self._bounds = self._bits.astype(np.float32)
        self._bounds *= 2.0**-53
        np.divide(weights, self._bounds, out=self._bounds)

    def keep(self, chosen: np.ndarray) -> None:
        self._bounds *= chosen

    def draw(self) -> int:
        highest = self._bounds.argmax()
        threshold = min(self._ratios(np.array([highest]))[0], self._bounds[highest])
        candidates = np.flatnonzero(self._bounds >= np.float32(threshold))
        return int(candidates[self._ratios(candidates).argmax()])

    def _ratios(self, ids: np.ndarray) -> np.ndarray:
        return np.asarray(self._weights[ids] / -np.log1p(self._bits[ids] * -(2.0**-53)))


_Method = _InverseCdf | _ExponentialSampling


def logprobs_of(
    logits: torch.Tensor, tokens: Sequence[int], top: int, candidates: int
) -> list[Logprobs]:
    """For each row of [rows, vocabulary] logits, its token's, and the `top` likeliest."""
    totals = logits[:, :candidates].logsumexp(1, keepdim=True)
    chosen = logits.gather(1, torch.tensor(tokens, device=logits.device)[:, None]) - totals
    values, ids = logits[:, :candidates].topk(min(top, candidates))
    rows = zip(chosen.flatten().tolist(), ids.tolist(), (values - totals).tolist(), strict=True)
    return [Logprobs(own, dict(zip(*best, strict=True))) for own, *best in rows]
