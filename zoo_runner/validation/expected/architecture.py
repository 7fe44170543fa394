"""transformers' reading of a config: its kinds of layer, and its RoPE frequencies.

The plugin's own reading is under test, so it must not decide what is worth running.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic
import torch

from zoo_core.errors import ZooError
from zoo_core.host.disk_cache import cached
from zoo_core.plugin.config import flattened
from zoo_core.reference.streaming import decoder_layers, empty_model
from zoo_runner.validation.expected.provenance import digest_of_sources, last_edit

_FILE = "architecture.json"
_NUMBERS_A_LAYER = re.compile(r"_.*|.*(idx|_id|index|number)")


class Rotary(pydantic.BaseModel):
    frequencies: list[float]
    magnitude: float


class Architecture(pydantic.BaseModel):
    """Empty if transformers does not know the model."""

    layers: list[tuple[str, ...]] = []
    """For each layer, a description of each of its parts. Parts that are alike have the same."""
    rotaries: list[Rotary] = []


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """It is cached, so that a second run need not import transformers."""

    def make(folder: Path) -> None:
        found = Architecture()
        with suppress(ZooError):
            model = empty_model(flattened(config), torch.float32)
            layers = [_parts(model.config, *pair) for pair in enumerate(decoder_layers(model))]
            found = Architecture(layers=layers, rotaries=[*_rotaries(model)])
        (folder / _FILE).write_text(found.model_dump_json())

    key = dict(config), last_edit("transformers"), digest_of_sources([Path(__file__)])
    with cached(key, make) as folder:
        return Architecture.model_validate_json((folder / _FILE).read_bytes())


def _parts(config: Any, number: int, layer: torch.nn.Module) -> tuple[str, ...]:
    def settings(module: torch.nn.Module) -> object:
        simple = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str | None)}
        own = {key: value for key, value in simple.items() if not _NUMBERS_A_LAYER.fullmatch(key)}
        return type(module).__name__, own, [p.shape for p in module.parameters(recurse=False)]

    # A model may pick a layer's mask by these, and tell the layer nothing.
    listed = [v[number] for k, v in vars(config).items() if k.endswith("layer_types") and v]
    children = ([*map(settings, child.modules())] for child in layer.children())
    return tuple(map(repr, [settings(layer), *listed, *children]))


def _rotaries(model: Any) -> Iterator[Rotary]:
    distinct = {type(m): m for m in model.modules() if "Rotary" in type(m).__name__}
    for module in distinct.values():
        for name in module._non_persistent_buffers_set:
            setattr(module, name, torch.full_like(getattr(module, name), torch.nan, device="cpu"))
        model._init_weights(module)
        for name, buffer in module.named_buffers():
            if name.endswith("inv_freq") and not buffer.is_meta and buffer.isfinite().all():
                magnitude = getattr(module, name.replace("inv_freq", "attention_scaling"), None)
                if magnitude is not None:
                    yield Rotary(frequencies=buffer.tolist(), magnitude=magnitude)
