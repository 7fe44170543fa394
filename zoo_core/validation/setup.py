"""Settle and check everything about a validation before either side runs."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo_core.ascend.platforms import Platform
from zoo_core.errors import ZooError
from zoo_core.host.arguments import checked_seed, whole_number
from zoo_core.host.cache import scratch_dir
from zoo_core.plugin.config import flattened
from zoo_core.plugin.layout import Checkpoint
from zoo_core.plugin.step import random_tokens
from zoo_core.runtime.build import Build
from zoo_core.runtime.checkpoint.synthetic import write_synthetic
from zoo_core.runtime.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_core.runtime.network import Network
from zoo_core.runtime.parallel import new_network
from zoo_core.runtime.source import Source
from zoo_core.validation import workload
from zoo_core.validation.needs import require_room

DEPTH = "num_hidden_layers"


@dataclass(frozen=True)
class Settings:
    build: Build
    layers: int | None
    batch: int | None
    prompt_len: int | None
    decode_steps: int | None
    seed: int
    only: str | None = None
    save_data: Path | None = None
    golden_data: Path | None = None

    def __post_init__(self) -> None:
        if self.save_data and self.golden_data:
            raise ZooError("--save-data runs the reference and --golden-data replaces it: give one")


@dataclass(frozen=True)
class Target:
    layer: int
    stage: str


@dataclass(frozen=True)
class Prepared:
    """Everything that is settled, and checked, before either side runs."""

    network: Network
    layers: int
    folder: Path
    checkpoint: Checkpoint
    trained: bool
    workload: workload.Workload
    only: Target | None


@contextmanager
def prepared(source: Source, platform: Platform, settings: Settings) -> Iterator[Prepared]:
    seed = checked_seed(settings.seed)
    network = new_network(source.plugin, source.config, settings.build, platform)
    depth = len(network.layers)
    layers = depth if settings.layers is None else whole_number("layers", settings.layers, 1, depth)
    if source.weights is None and source.named:
        reduced = {**flattened(source.config), **source.named.reductions}
        layers = reduced[DEPTH] if settings.layers is None else layers
        network = new_network(source.plugin, _with_depth(reduced, layers), settings.build, platform)
    lengths, decode_steps = _lengths(settings, network.config.context_limit)
    only = None if settings.only is None else _target(settings.only, network, layers)
    require_room(network, layers, lengths)
    with _weights(source, network, seed) as folder, closing(network):
        checkpoint = network.open(folder, streaming=True)
        trained, vocabulary = has_tokenizer(folder), network.config.vocab_size
        sequences = (
            workload.text_tokens(lengths, Tokenizer(folder), vocabulary, seed)
            if trained
            else random_tokens(lengths, vocabulary, seed)
        )
        work = workload.Workload(sequences, decode_steps, seed)
        yield Prepared(network, layers, folder, checkpoint, trained, work, only)


def _with_depth(config: Mapping[str, Any], layers: int) -> dict[str, Any]:
    """transformers wants its lists of each layer's type to be as long as the model is deep."""
    per_layer = (key for key in config if key.endswith("layer_types") and config[key])
    return {**config, **{key: config[key][:layers] for key in per_layer}, DEPTH: layers}


def _target(text: str, network: Network, layers: int) -> Target:
    number, _, stage = text.partition(":")
    numbers = [*range(layers), *network.all_layers[len(network.layers) :]]
    if number not in map(str, numbers):
        raise ZooError(
            f"--only takes LAYER:STAGE with a layer from 0 to {numbers[-1]}, not {text!r}"
        )
    if stage not in (stages := network.runner.stages(int(number))):
        raise ZooError(f"layer {number} has the stages {', '.join(stages)}, not {stage!r}")
    return Target(int(number), stage)


def _lengths(settings: Settings, context_limit: int) -> tuple[list[int], int]:
    """Each sequence's whole length, and how many of its tokens are decoded."""

    def chosen(name: str, value: int | None, default: int, least: int) -> int:
        return default if value is None else whole_number(name, value, least)

    batch = chosen("batch", settings.batch, workload.DEFAULT_BATCH, 1)
    whole_number("batch", batch, 1, 2**16)
    steps = chosen("decode_steps", settings.decode_steps, workload.DEFAULT_DECODE_STEPS, 0)
    fitting = max(1, min(workload.DEFAULT_PROMPT_LEN, context_limit - steps))
    longest = chosen("prompt_len", settings.prompt_len, fitting, 1)
    if longest + steps > context_limit:
        raise ZooError(
            f"a prompt of {longest} tokens and {steps} decode steps "
            f"pass the model's context limit of {context_limit}"
        )
    return [length + steps for length in workload.ragged_lengths(batch, longest)], steps


@contextmanager
def _weights(source: Source, network: Network, seed: int) -> Iterator[Path]:
    if source.weights is not None:
        yield source.folder()
        return
    # On disk like any checkpoint, so that both sides' loaders are part of what is validated.
    with scratch_dir() as folder:
        write_synthetic(folder, network.spec.config, network.layout, seed, network.config.fp8_block)
        yield folder
