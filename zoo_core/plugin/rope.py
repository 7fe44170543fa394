"""A config's RoPE settings, and the frequencies that they mean."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import torch

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class RopeSettings(pydantic.BaseModel, frozen=True):
    """A config's `rope_parameters`, under transformers' names."""

    rope_type: Literal["default", "linear", "yarn", "llama3"] = "default"
    rope_theta: Annotated[float, pydantic.Field(gt=1, allow_inf_nan=False)] = 10000.0
    original_max_position_embeddings: pydantic.PositiveInt = 1
    factor: Positive = 1.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    truncate: Literal[True] = True

    @pydantic.model_validator(mode="after")
    def _check_complete(self) -> "RopeSettings":
        for key in _REQUIRED[self.rope_type]:
            if key not in self.model_fields_set:
                raise ValueError(f"rope_type {self.rope_type!r} needs the RoPE setting {key}")
        return self

    @property
    def stretched_context(self) -> int:
        """The context that YaRN gives, which max_position_embeddings often leaves out."""
        yarn = self.rope_type == "yarn"
        return int(self.factor * self.original_max_position_embeddings) if yarn else 0

    def yarn_gain(self, weight: float = 1.0) -> float:
        """YaRN's correction to the size of queries and keys."""
        return 1.0 + 0.1 * weight * math.log(max(self.factor, 1.0))


@dataclass(frozen=True)
class Rope:
    """Rotary position embeddings for the first `dim` entries of a head."""

    dim: int
    settings: RopeSettings

    def frequencies(self) -> torch.Tensor:
        """Radians a position for each pair: a blend of the plain and the slowed frequency."""
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim
        plain: torch.Tensor = 1.0 / self.settings.rope_theta**exponents
        return torch.lerp(plain, plain / self.settings.factor, self._slowed_share(plain))

    def _slowed_share(self, plain: torch.Tensor) -> torch.Tensor:
        settings = self.settings
        if settings.rope_type == "yarn":
            first = max(math.floor(self._pair_that_turns(settings.beta_fast)), 0)
            last = min(math.ceil(self._pair_that_turns(settings.beta_slow)), self.dim - 1)
            return ((torch.arange(len(plain)) - first) / (last - first or 1e-3)).clamp(0, 1)
        if settings.rope_type == "llama3":
            turns = plain * settings.original_max_position_embeddings / math.tau
            low, high = settings.low_freq_factor, settings.high_freq_factor
            return ((high - turns) / (high - low)).clamp(0, 1)
        return torch.full_like(plain, settings.rope_type == "linear")

    def _pair_that_turns(self, turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        wavelength = self.settings.original_max_position_embeddings / turns
        return self.dim / 2 * math.log(wavelength / math.tau, self.settings.rope_theta)

    @property
    def magnitude(self) -> float:
        """What cos and sin are multiplied by."""
        settings = self.settings
        if settings.rope_type != "yarn":
            return 1.0
        if settings.attention_factor:
            return settings.attention_factor
        if settings.mscale and settings.mscale_all_dim:
            return settings.yarn_gain(settings.mscale) / settings.yarn_gain(settings.mscale_all_dim)
        return settings.yarn_gain()
