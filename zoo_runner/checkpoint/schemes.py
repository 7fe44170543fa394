"""Find out how a checkpoint is quantised, from its small files. Other schemes are refused here."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Scheme
from zoo_core.plugin.quantization import int8_config
from zoo_runner.checkpoint import compressed_tensors
from zoo_runner.checkpoint.files import read_json
from zoo_runner.checkpoint.shards import DESCRIPTIONS

DESCRIPTION = "quant_model_description.json"
_MODELSLIM: dict[str, Scheme] = {
    "W8A8_DYNAMIC": "W8A8_DYNAMIC",
    "W8A8": "W8A8",
    "W8A8_MIX": "W8A8_DYNAMIC",  # as vllm-ascend runs it, unless a node only decodes
    "W4A8_DYNAMIC": "W4A8_DYNAMIC",
}
_QUANTISED_CACHES = ("kv_cache_type", "kv_quant_type", "fa_quant_type", "indexer_quant_type")


def with_stored_types(
    config: Mapping[str, Any], folder: Path, names: Callable[[], Collection[str]]
) -> Mapping[str, Any]:
    """The config, with the types of an INT8 checkpoint in it. `names` lists its tensors."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, Mapping) else None
    settings = config.get("quantization_config") or nested
    if description := _description_in(folder):
        found = _modelslim(description)
    elif isinstance(settings, Mapping) and settings.get("quant_method") == "compressed-tensors":
        found = int8_config(compressed_tensors.schemes_of(settings, names))
    else:
        return config
    if isinstance(text, Mapping):
        text = {key: value for key, value in text.items() if key != "quantization_config"}
        config = {**config, "text_config": text}
    return {**config, "quantization_config": found}


def _description_in(folder: Path) -> Path | None:
    """ModelSlim's older writer puts the type in the file's name."""
    found = sorted(folder.glob(DESCRIPTIONS))
    if len(found) > 1 and found[0].name != DESCRIPTION:
        raise ZooError(f"{folder} has both {found[0].name} and {found[1].name}: keep one")
    return found[0] if found else None


def _modelslim(path: Path) -> dict[str, Any]:
    description = read_json(path)

    def refuse(what: str) -> ZooError:
        return ZooError(f"{path}: {what}. Of ModelSlim's types, zoo runs {', '.join(_MODELSLIM)}")

    for key in _QUANTISED_CACHES:
        if description.get(key) not in (None, "", "FLOAT"):
            raise refuse(f"{key} is {description[key]!r}, but caches and attention stay in float")
    if isinstance(metadata := description.get("metadata"), Mapping) and metadata.get("quarot"):
        raise refuse("metadata.quarot asks for an online rotation, which is not supported")
    size = description.get("group_size")
    types = {name: kind for name, kind in description.items() if "." in name}
    for name, kind in types.items():
        if kind != "FLOAT" and not (isinstance(kind, str) and kind in _MODELSLIM):
            raise refuse(f"{name} is {kind}, which is not supported")
        if name.endswith("_second") or (kind == "W4A8_DYNAMIC" and size not in (None, 0, -1)):
            raise refuse(
                f"{name} is {kind} with a group_size of {size!r}, but scales must be by channel"
            )
    weights = {n: kind for n, kind in types.items() if n.endswith(".weight") and kind != "FLOAT"}
    biases = [name for name in types if name.endswith(".bias")]
    return int8_config({name: _MODELSLIM[kind] for name, kind in weights.items()}, biases)
