"""From what a user typed to a plugin, a config and, if there are any, weights."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from zoo_core.discovery.catalog import NamedModel
from zoo_core.discovery.registry import Plugin, Registry
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.plugin.layout import Layout
from zoo_runner.checkpoint import shards
from zoo_runner.checkpoint.accounting import account
from zoo_runner.checkpoint.files import read_json
from zoo_runner.checkpoint.hub import Repository, is_hub_id
from zoo_runner.checkpoint.schemes import with_stored_types

PathOrName = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    """Where a model comes from. `named` is its listed entry, if it was asked for by name."""

    name: str
    plugin: Plugin
    config: Mapping[str, Any]
    named: NamedModel | None
    weights: Path | Repository | None
    plugin_chosen: bool = False

    def folder(self, layout: Layout | None = None) -> Path:
        """The weights, downloaded if need be, but not if their names do not fit the `layout`."""
        if self.weights is None:
            raise ZooError(f"{self.name} has no published weights: give some with --weights")
        if isinstance(self.weights, Path):
            return self.weights
        return self.weights.download(
            partial(account, self.weights, layout=layout) if layout else None
        )


def resolve(
    model: PathOrName,
    weights: PathOrName | None = None,
    revision: str | None = None,
    *,
    plugin_name: str | None = None,
    published_weights: bool = False,
) -> Source:
    """A bare name gets its hub repository only with `published_weights`."""
    registry, name = Registry().only(plugin_name), os.fspath(model)
    plugin, named = (registry.named(name) if isinstance(model, str) else None) or (None, None)
    if plugin and named:
        name = named.name
        if weights is None and published_weights:
            weights = named.repository
        if weights is None:
            _refuse_revision(revision)
            return Source(name, plugin, named.config, named, None, bool(plugin_name))
    elif not (os.path.exists(os.path.expanduser(name)) or "/" in name):
        raise registry.unknown_model(name)
    elif weights is not None:
        raise ZooError(f"{name} is already a checkpoint: --weights goes with a listed name")
    location = _locate(name if weights is None else os.fspath(weights), revision)
    folder = location if isinstance(location, Path) else location.small_files()
    config = read_json(folder / "config.json")
    model_type = config.get("model_type")
    if plugin and model_type not in plugin.family.model_types:
        raise ZooError(f"{location} has model_type {model_type!r}, which is not {name}'s")
    if plugin is None:
        try:
            plugin = registry.serving(model_type)
        except ZooError as error:
            message = f"{location}: {error}"
            if "auto_map" in config:
                message += " The code that its auto_map names is never run."
            raise ZooError(message) from error
    _warn_of_surprises(folder, config)
    typed = with_stored_types(config, folder, partial(_tensor_names, location, folder))
    return Source(name, plugin, typed, named, location, bool(plugin_name))


def _tensor_names(location: Path | Repository, folder: Path) -> Collection[str]:
    if isinstance(location, Repository):
        return location.tensor_names(folder)
    return shards.tensor_names(shards.entry_in(folder))


def _warn_of_surprises(folder: Path, config: Mapping[str, Any]) -> None:
    text = config.get("text_config")
    own = text if isinstance(text, Mapping) else config
    scaling, parameters = own.get("rope_scaling"), own.get("rope_parameters")
    if scaling and parameters and scaling != parameters:
        progress.warn(
            "config.json has both rope_scaling and rope_parameters. As in transformers, "
            "rope_scaling replaces all of rope_parameters, even its rope_theta: keep just one"
        )
    rope, kinds = scaling or parameters, own.get("layer_types") or ()
    by_type = [key for key in rope if key.endswith("_attention")] if isinstance(rope, dict) else []
    if by_type and isinstance(kinds, list | tuple) and not any(key in kinds for key in by_type):
        progress.warn(
            f"config.json has RoPE settings for {by_type[0]}, which its layer_types does not list, "
            "so they may not apply: put them directly in rope_parameters"
        )
    if (folder / "adapter_config.json").exists():
        progress.warn(
            "The adapter that adapter_config.json describes is not applied: merge it first"
        )


def _locate(text: str, revision: str | None) -> Path | Repository:
    path = Path(os.path.expanduser(text))
    if text and os.path.exists(path):
        _refuse_revision(revision)
        if path.is_dir():
            return path
        if path.name == "config.json":
            return path.parent
        raise ZooError(f"{text} is a file: give the checkpoint's folder")
    if is_hub_id(text):
        return Repository(text, revision)
    raise ZooError(f"there is no folder {text!r}, and that is not a hub id such as owner/name")


def _refuse_revision(revision: str | None) -> None:
    if revision is not None:
        raise ZooError("--revision applies only to weights from the hub")
