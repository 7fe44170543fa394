"""Settle and check everything about a validation before either side runs."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import get_args

from zoo_core.errors import ZooError
from zoo_core.host.arguments import checked_seed, whole_number
from zoo_core.host.cache import scratch_dir
from zoo_core.host.disk_cache import cached
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.config import flattened
from zoo_core.plugin.layout import Layout
from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.checkpoint.synthetic import SYNTHETIC_VERSION, write_synthetic
from zoo_runner.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_runner.engine.parallel import new_network
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.validation.cases import twin, workload
from zoo_runner.validation.cases.case import Case
from zoo_runner.validation.cases.edges import edge_workload, long_workload
from zoo_runner.validation.cases.memory_estimate import require_room
from zoo_runner.validation.cases.shape_sweep import SHORTEST_REACH, ShapeSweep
from zoo_runner.validation.judging.observer import Target
from zoo_runner.validation.report import TwinRun


@dataclass(frozen=True)
class BatchShape:
    batch: int
    prompt_len: int
    decode_steps: int


# The prompt passes attention's first tile of keys, so that its softmax is carried.
USUAL_SIZES = BatchShape(3, 520, 4)
_SHORT_SIZES = BatchShape(2, 36, 1)
# A threshold can count compressed keys, each of which stands for several tokens.
_PAST_A_THRESHOLD = 64
_TWIN_SHARD_TENSORS = 32  # a shard's header is read again for each of its tensors


@dataclass(frozen=True)
class Settings:
    """A validation's options, as the user gave them."""

    build: Build
    layers: int | None = None
    batch: int | None = None
    prompt_len: int | None = None
    decode_steps: int | None = None
    seed: int = 0
    only: str | None = None
    save_data: Path | None = None
    golden_data: Path | None = None
    twin: str | None = None
    dump: Path | None = None

    def __post_init__(self) -> None:
        checked_seed(self.seed)
        if self.save_data and self.golden_data:
            raise ZooError("--save-data runs the reference and --golden-data replaces it: give one")
        if self.twin not in (None, *get_args(TwinRun)):
            raise ZooError(f"unknown twin run {self.twin!r}: choose logic, precision or w8a8")
        if self.twin == "w8a8" and not self.build.quantization:
            raise ZooError("--twin w8a8 goes with --quantization w8a8")
        if self.twin and (given := self._given(besides="only")):
            raise ZooError(f"the twin chooses its own sizes and data, so --twin takes no {given}")

    @property
    def is_default(self) -> bool:
        """Whether the choice of what to run is ours, so that it must cover everything."""
        return not (self._given() or self.twin)

    def _given(self, besides: str = "") -> str | None:
        names = (
            "layers",
            "batch",
            "prompt_len",
            "decode_steps",
            "only",
            "save_data",
            "golden_data",
        )
        given = (name for name in names if name != besides and getattr(self, name) is not None)
        return next((f"--{name.replace('_', '-')}" for name in given), None)


def depth_checked(source: Source, model: Network, settings: Settings) -> tuple[Network, int]:
    """The network to validate, and how many of its layers. A listed name's is reduced."""
    depth = len(model.layers)
    layers = depth if settings.layers is None else whole_number("layers", settings.layers, 1, depth)
    if source.weights is not None or not source.named:
        return model, layers
    reduced = {**flattened(source.config), **source.named.reductions}
    reduced = twin.with_depth(reduced, settings.layers or twin.depth_of(reduced) or layers)
    network = new_network(source.plugin, reduced, settings.build, model.platform)
    return network, len(network.layers)


def short_sizes(source: Source) -> BatchShape:
    """For synthetic weights at the published widths, where the twins do the long work.

    The prompt passes each threshold that a reduction lowers, since a twin has too few heads to
    show every fault in a choice of keys.
    """
    lowered = twin.thresholds(source.named.reductions if source.named else {}).values()
    longest = max((n + _PAST_A_THRESHOLD for n in lowered), default=_SHORT_SIZES.prompt_len)
    return replace(_SHORT_SIZES, prompt_len=longest)


def chosen_sizes(settings: Settings, usual: BatchShape, context_limit: int) -> BatchShape:
    def chosen(name: str, default: int, least: int, most: int | None = None) -> int:
        value = getattr(settings, name)
        return default if value is None else whole_number(name, value, least, most)

    batch = chosen("batch", usual.batch, 1, 2**16)
    steps = chosen("decode_steps", usual.decode_steps, 0)
    longest = chosen("prompt_len", max(1, min(usual.prompt_len, context_limit - steps)), 1)
    if longest + steps > context_limit:
        raise ZooError(
            f"a prompt of {longest} tokens and {steps} decode steps "
            f"pass the model's context limit of {context_limit}"
        )
    return BatchShape(batch, longest, steps)


@contextmanager
def model_case(
    source: Source, network: Network, layers: int, sizes: BatchShape, settings: Settings
) -> Iterator[Case]:
    """The model itself, with the user's weights or with synthetic ones."""
    lengths, only = _lengths(sizes), _target(settings.only, network, layers)
    require_room(network, layers, lengths)
    with _weights(source, network, settings.seed) as (folder, key), closing(network):
        checkpoint = network.open(folder, streaming=True)
        trained, vocabulary = has_tokenizer(folder), network.config.vocab_size
        texts = (
            workload.text_tokens(lengths, Tokenizer(folder), vocabulary, settings.seed)
            if trained
            else random_tokens(lengths, vocabulary, settings.seed)
        )
        yield Case(
            network=network,
            layers=layers,
            folder=folder,
            checkpoint=checkpoint,
            workload=workload.prefill_then_decode(texts, sizes.decode_steps, settings.seed),
            only=only,
            trained=trained,
            kept_as=key,
        )


def twin_network(source: Source, model: Network, run: TwinRun) -> Network:
    """Logic is proved in FP32. A second layer shows what goes wrong only after the first."""
    logic = run == "logic"
    build = model.build if run == "precision" else replace(model.build, dtype="float32")
    build = replace(build, quantization=None) if logic else build
    make = partial(new_network, model.plugin, build=build, platform=model.platform)

    def depth(network: Network) -> int:
        return max(ShapeSweep(source, network).layers_needed(), 2 if logic else 1)

    return twin.twin_network(source, model, make, depth, stored_types=not logic)


@contextmanager
def twin_case(source: Source, network: Network, run: TwinRun, settings: Settings) -> Iterator[Case]:
    seed, config, layers = settings.seed, network.config, len(network.layers)
    only = _target(settings.only, network, layers)
    sweep = ShapeSweep(source, network)
    if run == "logic":
        work = edge_workload(sweep.context_needed(), config.vocab_size, seed)
    elif run == "w8a8":
        work = edge_workload(min(3 * PAGE_SIZE, config.context_limit), config.vocab_size, seed)
    else:
        context = min(SHORTEST_REACH + PAGE_SIZE // 2, config.context_limit)
        work = long_workload(context, config.vocab_size, seed)
    require_room(network, layers, [len(text) for text in work.texts])
    layout = twin.harsh(network.layout) if run == "logic" else network.layout
    drawn = _synthetic(network, layout, seed, _TWIN_SHARD_TENSORS, keep=source.weights is None)
    with drawn as (folder, key), closing(network):
        yield Case(
            network=network,
            layers=layers,
            folder=folder,
            checkpoint=network.open(folder),
            workload=work,
            only=only,
            twin=run,
            unlike=sweep.layers_that_differ_unseen(),
            kept_as=key,
        )


def _lengths(sizes: BatchShape) -> list[int]:
    prompts = workload.ragged_lengths(sizes.batch, sizes.prompt_len)
    return [length + sizes.decode_steps for length in prompts]


def _target(text: str | None, network: Network, layers: int) -> Target | None:
    if text is None:
        return None
    number, _, stage = text.partition(":")
    numbers = [*range(layers), *network.all_layers[len(network.layers) :]]
    if number not in map(str, numbers):
        raise ZooError(
            f"--only takes LAYER:STAGE with a layer from 0 to {numbers[-1]}, not {text!r}"
        )
    if stage not in (stages := network.runner.stages(int(number))):
        raise ZooError(f"layer {number} has the stages {', '.join(stages)}, not {stage!r}")
    return Target(int(number), stage)


@contextmanager
def _weights(source: Source, network: Network, seed: int) -> Iterator[tuple[Path, object]]:
    if source.weights is not None:
        yield source.folder(network.layout), None
    else:
        with _synthetic(network, network.layout, seed, None, keep=True) as drawn:
            yield drawn


@contextmanager
def _synthetic(
    network: Network, layout: Layout, seed: int, shard_tensors: int | None, *, keep: bool
) -> Iterator[tuple[Path, object]]:
    """On disk like any checkpoint, so that both sides' loaders are part of what is validated.

    Yields the folder, and the key that it is kept under.
    """
    recipe = (
        dict(network.spec.config),
        dict(layout),
        seed,
        network.config.fp8_block,
        shard_tensors,
    )
    if keep:
        key = (SYNTHETIC_VERSION, *recipe)
        with cached(key, lambda folder: write_synthetic(folder, *recipe)) as folder:
            yield folder, key
    else:
        with scratch_dir() as folder:
            write_synthetic(folder, *recipe)
            yield folder, None
