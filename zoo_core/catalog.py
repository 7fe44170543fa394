"""What a plugin offers: the answer to `list_models`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class NamedModel:
    name: str
    config: Mapping[str, Any]
    """The published config.json, so that the model can be studied with no download."""
    repository: str | None = None
    """Its weights on the Hugging Face hub."""
    reductions: Mapping[str, Any] = field(default_factory=dict)
    """Config values that replace the published ones for a validation on synthetic weights."""


@dataclass(frozen=True, kw_only=True)
class Family:
    model_types: Sequence[str]
    """The `model_type` values, from config.json, of the checkpoints that the plugin serves."""
    models: Sequence[NamedModel] = ()
