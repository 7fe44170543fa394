"""One validation, from a source to its report."""

import platform as host
import shlex
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from zoo_core.ascend.platforms import Platform
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.plugin.config import flattened
from zoo_core.reference import Reference
from zoo_core.runtime.build import Build
from zoo_core.runtime.checkpoint.hub import Repository
from zoo_core.runtime.source import Source
from zoo_core.validation import goldens
from zoo_core.validation.comparison import Comparison
from zoo_core.validation.report import Check, Inputs, Reduction, Report
from zoo_core.validation.setup import DEPTH, Prepared, Settings, prepared

_REPLAYED = ("layers", "batch", "prompt_len", "decode_steps", "seed")


def run_validation(source: Source, platform: Platform, settings: Settings) -> Report:
    if settings.save_data:
        goldens.check_destination(settings.save_data)
    with prepared(source, platform, settings) as run:
        network, layers, work = run.network, run.layers, run.workload
        reference = _reference(run, settings)
        checks = Comparison(network, run.checkpoint, work, reference, run.only, run.trained).run()
    published = flattened(source.named.config if source.named else source.config)
    report = Report(
        model=source.name,
        plugin=source.plugin.distribution,
        platform=platform.name,
        dtype=settings.build.dtype,
        quantization=settings.build.quantization,
        tensor_parallel_size=settings.build.tensor_parallel_size,
        weights=str(source.weights or "synthetic"),
        reductions=_reductions(
            published, {**flattened(network.spec.config), DEPTH: layers}, source
        ),
        inputs=Inputs(
            kind="text" if run.trained else "random ids",
            prompt_lengths=work.prompt_lengths,
            decode_steps=work.decode_steps,
            seed=settings.seed,
        ),
        versions=_versions(source),
        checks=checks,
        only=settings.only,
        golden_data=str(settings.golden_data) if settings.golden_data else None,
    )
    failure = report.first_failure
    return (
        replace(report, replay=_replay(source, platform, settings, failure)) if failure else report
    )


def _reference(run: Prepared, settings: Settings) -> Reference:
    if settings.golden_data:
        return goldens.load(settings.golden_data, goldens.fingerprint(run))
    layers, drafting = run.layers, run.network.spec.drafting
    if run.only and run.only.layer < layers and not settings.save_data:
        layers, drafting = run.only.layer + 1, False
    progress.status("Starting transformers")
    reference: Reference = run.network.plugin.call(
        "reference_forward",
        folder=run.folder,
        sequences=run.workload.sequences,
        layers=layers,
        next_tokens=run.workload.next_tokens if drafting else None,
        int8=run.network.spec.int8,
    )
    if len(reference.layers) != layers:
        raise ZooError(f"the reference ran {len(reference.layers)} layers, not {layers}")
    if settings.save_data:
        goldens.save(
            settings.save_data, goldens.fingerprint(run), run.workload.sequences, reference
        )
    return reference


def _replay(source: Source, platform: Platform, settings: Settings, failure: Check) -> str:
    in_a_layer = failure.layer is not None and failure.stage != "draft input"
    weights = source.weights.name if isinstance(source.weights, Repository) else source.weights
    options = {
        "weights": weights if source.named else None,
        "revision": getattr(source.weights, "revision", None),
        "platform": platform.name,
        "device": platform.device.index,
        "plugin": source.plugin.distribution if source.plugin_chosen else None,
        **{k: v for k, v in vars(settings.build).items() if v != getattr(Build, k)},
        **{name: getattr(settings, name) for name in _REPLAYED},
        "golden_data": settings.golden_data or settings.save_data,
        "only": f"{failure.layer}:{failure.stage}" if in_a_layer else None,
    }
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v is not None]
    model = f"./{source.name}" if source.name.startswith("-") else source.name
    return shlex.join(["zoo", "run", model, "--validate", *flags])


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
