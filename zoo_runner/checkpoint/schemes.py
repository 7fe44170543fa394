"""Find out how a checkpoint is quantised, from its small files. Other schemes are refused here."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Scheme
from zoo_core.plugin.quantization import int8_config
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
        found = _compressed_tensors(settings, names)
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
    types = {name: kind for name, kind in description.items() if "." in name}
    for name, kind in types.items():
        if kind != "FLOAT" and not (isinstance(kind, str) and kind in _MODELSLIM):
            raise refuse(f"{name} is {kind}, which is not supported")
        if name.endswith("_second") or (
            name.endswith(".weight") and _is_grouped(description, kind)
        ):
            raise refuse(f"{name} is {kind} with a group_size, but scales must be by channel")
    weights = {n: kind for n, kind in types.items() if n.endswith(".weight") and kind != "FLOAT"}
    biases = [name for name in types if name.endswith(".bias")]
    return int8_config({name: _MODELSLIM[kind] for name, kind in weights.items()}, biases)


def _is_grouped(description: Mapping[str, Any], kind: str) -> bool:
    size = description.get("group_size")
    return kind == "W4A8_DYNAMIC" and isinstance(size, int) and size > 0


def _compressed_tensors(
    settings: Mapping[str, Any], list_names: Callable[[], Collection[str]]
) -> dict[str, Any]:
    """The groups say which schemes there are. A module's own tensors say which one it has."""
    _require("format", settings.get("format"), "int-quantized", "mixed-precision")
    _require("kv_cache_scheme", settings.get("kv_cache_scheme"), None)
    _require("transform_config", settings.get("transform_config") or None, None)
    for key in ("sparsity_config", "moe_sparsity_config"):
        _require(f"{key}.format", _section(settings, key).get("format", "dense"), "dense")
    groups = _section(settings, "config_groups")
    if not groups:
        raise ZooError("config.json: compressed-tensors needs config_groups")
    statics = {_is_static(f"config_groups.{key}", _section(groups, key)) for key in groups}
    names = set(list_names())
    schemes: dict[str, Scheme] = {}
    for module in (n.removesuffix(".weight_scale") for n in names if n.endswith(".weight_scale")):
        static = f"{module}.input_scale" in names
        if static not in statics:
            has, every = ("has an", "dynamic") if static else ("has no", "static")
            raise ZooError(f"{module} {has} input_scale, but config_groups are all {every}")
        schemes[f"{module}.weight"] = "W8A8" if static else "W8A8_DYNAMIC"
    return int8_config(dict(sorted(schemes.items())))


def _is_static(where: str, group: Mapping[str, Any]) -> bool:
    weights, inputs = _section(group, "weights"), _section(group, "input_activations")
    scheme = f"W{weights.get('num_bits', 16)}A{inputs.get('num_bits', 16)}"
    _require(f"{where}'s scheme", scheme, "W8A8", "W4A8")
    _require(f"{where}.format", group.get("format") or "int-quantized", "int-quantized")
    _require(f"{where}.output_activations", group.get("output_activations"), None)
    for side, settings in (("weights", weights), ("input_activations", inputs)):
        _require(f"{where}.{side}.type", settings.get("type", "int"), "int")
    by_channel = "group" if (weights.get("group_size") or 0) > 0 else "channel"
    _require(
        f"{where}.weights.strategy", weights.get("strategy") or by_channel, "channel", "tensor"
    )
    _require(f"{where}.weights.symmetric", weights.get("symmetric", True), True)
    _require(f"{where}.input_activations.dynamic", inputs.get("dynamic", False), True, False)
    dynamic = inputs.get("dynamic", False)
    strategy = "token" if dynamic else "tensor"
    _require(f"{where}.input_activations.strategy", inputs.get("strategy") or "tensor", strategy)
    if dynamic:
        _require(f"{where}.input_activations.symmetric", inputs.get("symmetric", True), True)
    return not dynamic


def _section(settings: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = settings.get(key) or {}
    if not isinstance(section, Mapping):
        raise ZooError(f"config.json: in quantization_config, {key} is {section!r}, not an object")
    return section


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ZooError(
            f"config.json: compressed-tensors' {what} is {value!r}, "
            f"and zoo runs only {' or '.join(map(repr, supported))}"
        )
