"""A request's settings for choosing its tokens. Their ranges are checked here, and nowhere else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from zoo_core.host.arguments import ArgumentError, checked_seed, real_number, whole_number

MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before any penalty, temperature or limit on the choice."""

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
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    ignore_eos: bool = False
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    logprobs: int | None = None
    echo: bool = False
    """Whether the prompt is a part of the result, so that `logprobs` covers it too."""

    def __post_init__(self) -> None:
        whole_number("max_tokens", self.max_tokens, 0 if self.echo else 1)
        real_number("temperature", self.temperature, 0)
        real_number("top_p", self.top_p, 0, 1)
        whole_number("top_k", self.top_k, 0)
        real_number("min_p", self.min_p, 0, 1)
        real_number("repetition_penalty", self.repetition_penalty, 0.01, 100)
        real_number("presence_penalty", self.presence_penalty, -2, 2)
        real_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if not isinstance(self.logit_bias, Mapping):
            raise ArgumentError("logit_bias must map token ids to numbers", "logit_bias")
        for bias in self.logit_bias.values():
            real_number("logit_bias", bias, -100, 100)
        if self.seed is not None:
            checked_seed(self.seed)
        if not isinstance(self.stop, Sequence) or not all(
            isinstance(stop, str) and stop for stop in self.stop
        ):
            message = f"stop must be strings that are not empty, not {self.stop!r}"
            raise ArgumentError(message, "stop")
        if not isinstance(self.stop_token_ids, Sequence):
            raise ArgumentError("stop_token_ids must be a list of token ids", "stop_token_ids")
        if self.logprobs is not None:
            whole_number("logprobs", self.logprobs, 0, MOST_LOGPROBS)

    def check_ids(self, vocabulary: int) -> None:
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(self, name):
                if not (isinstance(token, int) and 0 <= token < vocabulary):
                    message = f"{name}: a token id must be from 0 to {vocabulary - 1}"
                    raise ArgumentError(f"{message}, not {token!r}", name)

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None
