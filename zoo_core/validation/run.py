"""One validation, from a source to its report."""

import platform as host
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from zoo_core import progress
from zoo_core.arguments import checked_seed, whole_number
from zoo_core.cache import scratch_dir
from zoo_core.checkpoint.reader import Checkpoint
from zoo_core.checkpoint.synthetic import write_synthetic
from zoo_core.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_core.errors import ZooError
from zoo_core.network import Network
from zoo_core.platforms import Platform
from zoo_core.source import Source
from zoo_core.step import random_tokens
from zoo_core.validation import workload
from zoo_core.validation.comparison import Comparison
from zoo_core.validation.report import Inputs, Reduction, Report

_DEPTH = "num_hidden_layers"


@dataclass(frozen=True)
class Settings:
    dtype: str
    layers: int | None
    batch: int | None
    prompt_len: int | None
    decode_steps: int | None
    seed: int
    speculative: str | None = None


@dataclass(frozen=True)
class Prepared:
    """Everything that is settled, and checked, before either side runs."""

    network: Network
    layers: int
    folder: Path
    checkpoint: Checkpoint
    trained: bool
    workload: workload.Workload


@contextmanager
def prepared(source: Source, platform: Platform, settings: Settings) -> Iterator[Prepared]:
    seed = checked_seed(settings.seed)
    network = Network(source.plugin, source.config, settings.dtype, platform, settings.speculative)
    depth = len(network.layers)
    layers = depth if settings.layers is None else whole_number("layers", settings.layers, 1, depth)
    if source.weights is None and source.named:
        reduced = {**source.config, **source.named.reductions}
        layers = reduced[_DEPTH] if settings.layers is None else layers
        network = Network(
            source.plugin,
            {**reduced, _DEPTH: layers},
            settings.dtype,
            platform,
            settings.speculative,
        )
    lengths, decode_steps = _lengths(settings, network.config.context_limit)
    with _weights(source, network, seed) as folder:
        checkpoint = network.open(folder)
        trained, vocabulary = has_tokenizer(folder), network.config.vocab_size
        sequences = (
            workload.text_tokens(lengths, Tokenizer(folder), vocabulary, seed)
            if trained
            else random_tokens(lengths, vocabulary, seed)
        )
        work = workload.Workload(sequences, decode_steps, seed)
        yield Prepared(network, layers, folder, checkpoint, trained, work)


def run_validation(source: Source, platform: Platform, settings: Settings) -> Report:
    with prepared(source, platform, settings) as run:
        network, layers, work = run.network, run.layers, run.workload
        progress.status("Starting transformers")
        reference = source.plugin.call(
            "reference_forward",
            folder=run.folder,
            sequences=work.sequences,
            layers=layers,
            next_tokens=work.next_tokens if network.spec.drafting else None,
        )
        if len(reference.layers) != layers:
            raise ZooError(f"the reference ran {len(reference.layers)} layers, not {layers}")
        # The gate's limits are for a trained model's logits, which a part of one does not give.
        gated = run.trained and layers == len(network.layers)
        checks = Comparison(network, run.checkpoint, work, reference).checks(trained=gated)
    published = source.named.config if source.named else source.config
    return Report(
        model=source.name,
        plugin=source.plugin.distribution,
        platform=platform.name,
        dtype=settings.dtype,
        weights=str(source.weights or "synthetic"),
        reductions=_reductions(published, {**network.spec.config, _DEPTH: layers}, source),
        inputs=Inputs(
            kind="text" if run.trained else "random ids",
            prompt_lengths=work.prompt_lengths,
            decode_steps=work.decode_steps,
            seed=settings.seed,
        ),
        versions=_versions(source),
        checks=checks,
    )


def _lengths(settings: Settings, context_limit: int) -> tuple[list[int], int]:
    """Each sequence's whole length, and how many of its tokens are decoded."""

    def chosen(name: str, value: int | None, default: int, least: int) -> int:
        return default if value is None else whole_number(name, value, least)

    batch = chosen("batch", settings.batch, workload.DEFAULT_BATCH, 1)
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


def _reductions(
    published: Mapping[str, Any], used: Mapping[str, Any], source: Source
) -> list[Reduction]:
    """Also the sizes in which the weights given for a named model differ from it."""
    synthetic = source.weights is None
    return [
        Reduction(key=key, published=value, used=used[key])
        for key, value in published.items()
        if used.get(key, value) != value and (synthetic or type(value) is int)
    ]


def _versions(source: Source) -> dict[str, str]:
    packages = ("zoo-core", "pypto", "torch", "transformers")
    return {
        **{name: version(name) for name in packages},
        source.plugin.distribution: source.plugin.version,
        "python": host.python_version(),
    }
