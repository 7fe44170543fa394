"""From what a user typed to a plugin, a config and, if there are any, weights."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo_core.discovery.catalog import NamedModel
from zoo_core.discovery.registry import Plugin, Registry
from zoo_core.errors import ZooError
from zoo_core.runtime.checkpoint.files import read_json
from zoo_core.runtime.checkpoint.hub import Repository, is_hub_id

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

    def folder(self) -> Path:
        """The weights, downloaded if need be."""
        if self.weights is None:
            raise ZooError(f"{self.name} has no published weights: give some with --weights")
        return self.weights if isinstance(self.weights, Path) else self.weights.download()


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
    local = isinstance(location, Path)
    config = read_json(location / "config.json" if local else location.config_file())  # type: ignore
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
    return Source(name, plugin, config, named, location, bool(plugin_name))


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
