"""A request's settings for choosing its tokens."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import Field

from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.strict import explained

MOST_LOGPROBS = 20


@dataclass(frozen=True)
class Logprobs:
    """Of the model's own distribution, before any penalty, temperature or limit on the choice."""

    logprob: float
    """The chosen token's."""
    top: dict[int, float]
    """The likeliest tokens' by id, best first."""


class SamplingSettings(pydantic.BaseModel, allow_inf_nan=False):
    """Those that the server's requests and generation_config.json call by the same names."""

    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    """As in vLLM, both 0 and -1 keep every token."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)


class Sampling(SamplingSettings):
    """All of a request's choices share one."""

    max_tokens: int = Field(ge=0)
    min_tokens: int = Field(default=0, ge=0)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, fail_fast=True
    )
    seed: int | None = Field(default=None, ge=0, le=2**63 - 1)
    ignore_eos: bool = False
    stop: list[Annotated[str, Field(min_length=1)]] = []
    stop_token_ids: list[int] = []
    logprobs: int | None = Field(default=None, ge=0, le=MOST_LOGPROBS)
    echo: bool = False
    """Whether the prompt is a part of the result, so that `logprobs` covers it too."""

    def __init__(self, **settings: Any) -> None:
        with explained(Sampling):
            super().__init__(**settings)
        if not (self.max_tokens or self.echo):
            raise ArgumentError("max_tokens must be at least 1, not 0", "max_tokens")
        if self.min_tokens > self.max_tokens:
            message = f"min_tokens must be at most max_tokens, {self.max_tokens}"
            raise ArgumentError(message, "min_tokens")

    def check_ids(self, vocabulary: int) -> None:
        for name, token in self._extreme_ids:
            if not 0 <= token < vocabulary:
                message = f"{name}: a token id must be from 0 to {vocabulary - 1}, not {token}"
                raise ArgumentError(message, name)

    @cached_property
    def _extreme_ids(self) -> list[tuple[str, int]]:
        given = {"logit_bias": self.logit_bias.keys(), "stop_token_ids": self.stop_token_ids}
        return [(name, end(ids)) for name, ids in given.items() if ids for end in (min, max)]

    @cached_property
    def bias_vector(self) -> np.ndarray:
        """`logit_bias` for each id up to its last. Check the ids first."""
        vector = np.zeros(max(self.logit_bias, default=-1) + 1, np.float32)
        vector[list(self.logit_bias)] = list(self.logit_bias.values())
        return vector

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None
