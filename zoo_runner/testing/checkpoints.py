"""Checkpoints for tests."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from zoo_ascend.platforms import Emu
from zoo_core.discovery.registry import Registry
from zoo_runner.checkpoint.files import read_json
from zoo_runner.checkpoint.synthetic import write_synthetic
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.describing import describe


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


def model_info(name: str) -> dict[str, Any]:
    """A listed model's sizes, under the names of the fields of `zoo info --json`."""
    return asdict(describe(resolve(name), Build()))


def plain_logits(folder: Path, tokens: list[int], stand_in: Any) -> torch.Tensor | None:
    """By transformers' own loader. `stand_in` is the config for a model_type that it lacks."""
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM

    known = read_json(folder / "config.json")["model_type"] in CONFIG_MAPPING
    if not known and stand_in is None:
        return None
    loaded: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=None if known else stand_in,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
    )
    model, loading = loaded
    assert not loading["missing_keys"], f"from_pretrained finds no {loading['missing_keys']}"
    with torch.no_grad():
        logits: torch.Tensor = model(torch.tensor([tokens])).logits[0]
    return logits
