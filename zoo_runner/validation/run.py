"""One validation, from a source to its report."""

import platform as host
import shlex
from dataclasses import asdict, replace
from importlib.metadata import version

from zoo_ascend.graph.adapter import release
from zoo_ascend.npu import STAND_IN
from zoo_ascend.platforms import Platform
from zoo_core.plugin.config import flattened
from zoo_runner.checkpoint.hub import Repository
from zoo_runner.execution.build import Build
from zoo_runner.execution.kernels import overrides_of
from zoo_runner.execution.source import Source
from zoo_runner.profiling.outputs import prepare_folder
from zoo_runner.validation.cases import twin
from zoo_runner.validation.cases.settings import BatchShape, Settings
from zoo_runner.validation.cases.workload import ragged_lengths
from zoo_runner.validation.coverage.int8_share import int8_share
from zoo_runner.validation.expected import goldens
from zoo_runner.validation.report import Check, Inputs, Report, reductions_of
from zoo_runner.validation.validation import Validation


def run_validation(source: Source, platform: Platform, settings: Settings) -> Report:
    if settings.save_data:
        goldens.check_destination(settings.save_data)
    if settings.dump:
        prepare_folder(settings.dump)
    validation = Validation(source, platform, settings)
    validation.run()
    published = flattened(source.named.config if source.named else source.config)
    used = twin.with_depth(flattened(validation.network.spec.config), validation.layers)
    shape = validation.shape
    report = Report(
        model=source.name,
        plugin=source.plugin.distribution,
        platform=platform.name,
        dtype=settings.build.dtype,
        quantization=settings.build.quantization,
        tensor_parallel_size=settings.build.tensor_parallel_size,
        weights=str(source.weights or "synthetic"),
        reductions=reductions_of(published, used, sizes_only=source.weights is not None),
        inputs=Inputs(
            kind="text" if validation.trained else "random ids",
            prompt_lengths=[] if settings.twin else ragged_lengths(shape.batch, shape.prompt_len),
            decode_steps=0 if settings.twin else shape.decode_steps,
            seed=settings.seed,
        ),
        versions=_versions(source),
        checks=validation.checks,
        only=settings.only,
        golden_data=str(settings.golden_data) if settings.golden_data else None,
        overrides=overrides_of(source.plugin),
        wrong_op=validation.wrong_op,
        reference_cached=validation.reference_cached,
        engine=validation.engine,
        int8_share=int8_share(validation.model),
        twins=validation.twins,
        coverage=validation.coverage(),
        warnings=validation.warnings,
        races=validation.races.races,
        race_scope=validation.races.scope,
    )
    if failure := report.first_failure:
        return replace(report, replay=_replay(source, platform, settings, shape, failure))
    return report


def _replay(
    source: Source, platform: Platform, settings: Settings, shape: BatchShape, failure: Check
) -> str:
    weights = source.weights.name if isinstance(source.weights, Repository) else source.weights
    stand_in = platform.name == STAND_IN
    options = {
        "weights": weights if source.named else None,
        "revision": getattr(source.weights, "revision", None),
        "platform": "npu" if stand_in else platform.name,
        "device": platform.device.index,
        "plugin": source.plugin.distribution if source.plugin_chosen else None,
        **{k: v for k, v in vars(settings.build).items() if v != getattr(Build, k)},
        "seed": settings.seed,
    }
    # No narrower run would show these again.
    is_of_the_default_run = (
        failure.metric in ("hardware rule", "races") or failure.stage == "tables"
    )
    if failure.launch and settings.only:
        options["only"] = settings.only
    is_of_the_default_run |= failure.launch is not None
    if failure.twin:
        options["twin"] = failure.twin
    elif not is_of_the_default_run:
        golden_data = settings.golden_data or settings.save_data
        options |= {"layers": settings.layers, **asdict(shape), "golden_data": golden_data}
    in_a_layer = failure.layer is not None and failure.stage != "draft input"
    if in_a_layer and not is_of_the_default_run:
        options["only"] = f"{failure.layer}:{failure.stage}"
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in options.items() if v is not None]
    flags += [f"--override={text}" for text in overrides_of(source.plugin)]
    model = f"./{source.name}" if source.name.startswith("-") else source.name
    zoo = ["zoo", "exec", "-m", "zoo_core"] if stand_in else ["zoo"]
    return shlex.join([*zoo, "run", model, "--validate", *flags])


def _versions(source: Source) -> dict[str, str]:
    packages = ("zoo-core", "pypto", "torch", "transformers")
    return {
        **{name: version(name) for name in packages},
        "pypto": release.version(),  # CANN's own may be ahead of the one that pip installed
        source.plugin.distribution: source.plugin.version,
        "python": host.python_version(),
    }
