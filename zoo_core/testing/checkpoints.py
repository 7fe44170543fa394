"""Checkpoints for tests."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zoo_core.ascend.platforms import Emu
from zoo_core.discovery.registry import Registry
from zoo_core.runtime.build import Build
from zoo_core.runtime.checkpoint.synthetic import write_synthetic
from zoo_core.runtime.network import Network


def synthetic_checkpoint(
    folder: Path,
    config: Mapping[str, Any],
    *,
    plugin: str | None = None,
    speculative: str | None = None,
) -> Path:
    """Write seeded weights for a config.json, as its plugin lays them out. Returns `folder`."""
    owner = Registry().only(plugin).serving(config["model_type"])
    network = Network(owner, config, Build(speculative=speculative), Emu())
    folder.mkdir(parents=True, exist_ok=True)
    write_synthetic(folder, config, network.layout, 0, network.config.fp8_block)
    return folder
