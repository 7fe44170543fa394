"""`--compile-only`: put every variant of a model's launches through all of PyPTO's passes."""

from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.lowering import CompileJob, Toolchain, compile_all
from zoo_ascend.races.findings import Race
from zoo_ascend.races.launches import remember
from zoo_core.host import progress
from zoo_runner.engine.variants import ChunkSizes, steps_for_every_variant
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryRun, dry_network
from zoo_runner.execution.fusion import parts_of
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.profiling.outputs import file_name, prepare_folder
from zoo_runner.profiling.step_races import VALIDATED_STEPS, StepLaunch, StepShape, launches_of

_MOST_REQUESTS = 128  # more take no other tile


@dataclass(frozen=True)
class Compiled:
    name: str
    stage: str
    seconds: float
    source: str
    buffers: dict[str, int]  # as in `CompiledKernel`
    ops: list[str]  # the kernels that a fused one stands for
    races: list[Race]
    workspace_bytes: int


@dataclass
class _Variant:
    name: str
    stage: str
    call: Call
    launches: dict[str, LaunchArguments] = field(default_factory=dict)
    early_reads: list[Race] = field(default_factory=list)


def compile_model(
    source: Source,
    build: Build,
    dump_passes: Path | None = None,
    dump_code: Path | None = None,
    *,
    every_variant: bool = True,
) -> list[Compiled]:
    """Compile the launches of a decode step and a ragged prefill, and check them for races.

    With `every_variant`, so too their ops alone, and every other launch that a server may make.
    Each of `dump_passes` and `dump_code` gets a folder for each kernel.
    """
    for folder in filter(None, (dump_passes, dump_code)):
        prepare_folder(folder)
    Toolchain.build()
    progress.status("Finding the variants of the launches")
    steps = [*VALIDATED_STEPS, *(_other_steps(dry_network(source, build)) if every_variant else ())]
    variants = _variants(launches_of(dry_network(source, build, routed=True), steps), every_variant)
    jobs = []
    for number, variant in enumerate(variants, start=1):
        own = file_name(number, variant.name, variant.stage)
        passes, code = (folder and folder.absolute() / own for folder in (dump_passes, dump_code))
        jobs.append(CompileJob(variant.call, passes, code, [*variant.launches.values()]))
    compiled = []
    with closing(compile_all(jobs)) as results:
        for number, (variant, job) in enumerate(zip(variants, jobs, strict=True), start=1):
            progress.status(
                f"Compiling {variant.name} for {variant.stage}: {number} of {len(jobs)}"
            )
            result, checks = next(results)
            for arguments, check in zip(job.launches, checks, strict=True):
                remember(trace(job.call), arguments, check)
            races = [*variant.early_reads, *(race for check in checks for race in check.races)]
            compiled.append(
                Compiled(
                    *(variant.name, variant.stage, result.seconds, result.source, result.buffers),
                    ops=[own for own, _ in parts_of(variant.name, variant.call)],
                    races=list(dict.fromkeys(races)),
                    workspace_bytes=max(check.workspace_bytes for check in checks),
                )
            )
    return compiled


def _other_steps(network: Network) -> list[StepShape]:
    """For each variant, the steps with the fewest and the most rows that launch it, at the
    shortest context that does.
    """

    def shape(sizes: ChunkSizes) -> StepShape:
        return StepShape("a step", sizes, is_decode=all(new == 1 for new, _ in sizes))

    def variants_of(sizes: ChunkSizes) -> set[Hashable]:
        run = DryRun(network, shape(sizes).chunks(network), fused=True)
        return {(call.kernel, call.specialisation) for _, call in run.launches(len(sizes))}

    steps: dict[Hashable, list[ChunkSizes]] = {}
    for sizes in steps_for_every_variant(variants_of, network.config.context_limit, _MOST_REQUESTS):
        for variant in variants_of(sizes):
            own = steps.setdefault(variant, [sizes, sizes])
            if _rows(sizes) > _rows(own[1]):
                own[1] = sizes
    distinct = {tuple(sizes): sizes for own in steps.values() for sizes in own}
    return list(map(shape, distinct.values()))


def _rows(sizes: ChunkSizes) -> int:
    return sum(new for new, _ in sizes)


def _variants(launches: Sequence[StepLaunch], each_op: bool) -> list[_Variant]:
    variants: dict[object, _Variant] = {}
    for launch in launches:
        stage = "decode" if launch.step.is_decode else "prefill"
        alone = each_op and launch.step in VALIDATED_STEPS
        parts = parts_of(launch.name, launch.call) if alone else []
        for name, call in (*parts, (launch.name, launch.call)):
            key = name, call.kernel, call.specialisation
            variant = variants.setdefault(key, _Variant(name, stage, call))
            arguments = LaunchArguments.of_call(call)
            variant.launches[arguments.digest] = arguments
        variant.early_reads += launch.early_reads
    return list(variants.values())
