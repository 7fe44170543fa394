"""What a plugin offers: the answer to `list_models`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class NamedModel:
    """A model that `zoo list` shows, and that commands take by its `name`."""

    name: str
    config: Mapping[str, Any]
    """The published config.json, so that the model can be studied with no download."""
    repository: str | None = None
    """Its weights on the Hugging Face hub."""
    reductions: Mapping[str, Any] = field(default_factory=dict)
    """Config values that replace the published ones for a validation on synthetic weights."""


@dataclass(frozen=True, kw_only=True)
class Family:
    """What a plugin offers."""

    model_types: Sequence[str]
    """The `model_type` values, from config.json, of the checkpoints that the plugin serves."""
    models: Sequence[NamedModel] = ()
    supports: Sequence[Literal["w8a8", "tensor-parallel"]] = ()
    """What its blocks and reference are written for. The options for the rest are refused."""
    chat_template: str | None = None
    """Jinja, as in transformers, for checkpoints that have none of their own."""
    chat_format: str | None = None
    """Its `ChatFormat`, as "module:name": how it writes reasoning and tool calls."""

    def __post_init__(self) -> None:
        # Checked here, so that a slip shows as this plugin's and not in another's command.
        if not _list_of(self.model_types, str):
            raise TypeError("Family's model_types must be a list of strings")
        if not _list_of(self.models, NamedModel) or not _list_of(
            [m.name for m in self.models], str
        ):
            raise TypeError("Family's models must be a list of NamedModel, named by strings")


def _list_of(values: object, kind: type) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(value, kind) for value in values)
