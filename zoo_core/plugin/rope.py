"""A config's RoPE settings, and the frequencies that they mean."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import pydantic
import torch

from zoo_core.errors import ZooError

Positive = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]

_REQUIRED = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "proportional": (),
    "longrope": ("short_factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}


class RopeSettings(pydantic.BaseModel, frozen=True):
    """A config's `rope_parameters`, under transformers' names.

    "dynamic" and "longrope" change their frequencies once a sequence passes the trained length,
    which would make cached keys stale. So they run only up to that length.
    """

    rope_type: Literal[
        "default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"
    ] = "default"
    rope_theta: Annotated[float, pydantic.Field(gt=1, allow_inf_nan=False)] = 10000.0
    original_max_position_embeddings: Annotated[int, pydantic.Field(gt=0, le=2**24)] = 1
    factor: Annotated[float, pydantic.Field(ge=2**-24, le=2**24)] = 1.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    attention_factor: Positive | None = None
    mscale: pydantic.FiniteFloat | None = None
    mscale_all_dim: pydantic.FiniteFloat | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    partial_rotary_factor: Annotated[float, pydantic.Field(ge=0, le=1)] = 1.0

    @pydantic.model_validator(mode="after")
    def _check_complete(self) -> "RopeSettings":
        for key in _REQUIRED[self.rope_type]:
            if key not in self.model_fields_set:
                raise ValueError(f"rope_type {self.rope_type!r} needs the RoPE setting {key}")
        return self

    @property
    def stretched_context(self) -> int:
        """The context that scaling gives, which max_position_embeddings often leaves out."""
        stretches = self.rope_type in ("yarn", "linear")
        return int(self.factor * self.original_max_position_embeddings) if stretches else 0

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
        plain: torch.Tensor = 1.0 / (periods := self.settings.rope_theta**exponents)
        if self.settings.rope_type == "yarn":
            # Rounded as YaRN's own code rounds it: a last bit here is a visible angle later on.
            kept = 1 - self._slowed_share(plain)
            return plain * kept + 1.0 / (self.settings.factor * periods) * (1 - kept)
        if self.settings.rope_type == "longrope":
            if len(factors := self.settings.short_factor) != len(plain):
                raise ZooError(f"config.json: short_factor must have {len(plain)} entries")
            return plain / torch.tensor(factors)
        if self.settings.rope_type == "proportional":
            plain[int(self.settings.partial_rotary_factor * self.dim // 2) :] = 0
        return torch.lerp(plain, plain / self.settings.factor, self._slowed_share(plain))

    def _slowed_share(self, plain: torch.Tensor) -> torch.Tensor:
        settings = self.settings
        if settings.rope_type == "yarn":
            first, last = map(self._pair_that_turns, (settings.beta_fast, settings.beta_slow))
            if settings.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.dim - 1)
            return ((torch.arange(len(plain)) - first) / (last - first or 1e-3)).clamp(0, 1)
        if settings.rope_type == "llama3":
            turns = plain * settings.original_max_position_embeddings / math.tau
            low, high = settings.low_freq_factor, settings.high_freq_factor
            return ((high - turns) / (high - low)).clamp(0, 1)
        return torch.full_like(plain, settings.rope_type in ("linear", "proportional"))

    def _pair_that_turns(self, turns: float) -> float:
        """The pair that makes this many turns over the original context."""
        wavelength = self.settings.original_max_position_embeddings / turns
        return self.dim / 2 * math.log(wavelength / math.tau, self.settings.rope_theta)

    @property
    def magnitude(self) -> float:
        """What cos and sin are multiplied by."""
        settings = self.settings
        if settings.rope_type not in ("yarn", "longrope"):
            return 1.0
        if settings.attention_factor:
            return settings.attention_factor
        if settings.rope_type == "longrope":
            original = max(settings.original_max_position_embeddings, 2)
            return math.sqrt(1 + math.log(max(settings.factor, 1.0), original))
        if settings.mscale and settings.mscale_all_dim:
            return settings.yarn_gain(settings.mscale) / settings.yarn_gain(settings.mscale_all_dim)
        return settings.yarn_gain()
