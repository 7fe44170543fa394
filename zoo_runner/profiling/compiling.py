"""`--compile-only`: put every kernel of a model through all of PyPTO's passes."""

from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from zoo_ascend.graph.call import Call
from zoo_ascend.lowering import CompileJob, compile_all
from zoo_core.host import progress
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, Phase, dry_network
from zoo_runner.execution.fusion import parts_of
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.profiling.outputs import file_name, prepare_folder

_CONTEXT = 8192
_STEPS: list[tuple[Phase, int, int]] = [("decode", 16, _CONTEXT), ("prefill", 1, 512)]


@dataclass(frozen=True)
class Compiled:
    name: str
    stage: str
    seconds: float
    source: str
    buffers: dict[str, int]  # as in `CompiledKernel`
    ops: list[str]  # the kernels that a fused one stands for


def compile_model(
    source: Source,
    build: Build,
    dump_passes: Path | None = None,
    dump_code: Path | None = None,
    *,
    each_op: bool = True,
) -> list[Compiled]:
    """The fused stages that a card runs and, with `each_op`, their ops alone.

    Each of `dump_passes` and `dump_code` gets a folder for each kernel.
    """
    calls = _distinct_calls(dry_network(source, build), each_op)
    for folder in filter(None, (dump_passes, dump_code)):
        prepare_folder(folder)
    jobs = []
    for number, (name, stage, call) in enumerate(calls, start=1):
        own = file_name(number, name, stage)
        passes, code = (folder and folder.absolute() / own for folder in (dump_passes, dump_code))
        jobs.append(CompileJob(call, passes, code))
    compiled = []
    with closing(compile_all(jobs)) as results:
        for number, (name, stage, call) in enumerate(calls, start=1):
            progress.status(f"Compiling {name} for {stage}: {number} of {len(calls)}")
            result, _ = next(results)
            ops = [own for own, _ in parts_of(name, call)]
            compiled.append(
                Compiled(name, stage, result.seconds, result.source, result.buffers, ops)
            )
    return compiled


def _distinct_calls(network: Network, each_op: bool) -> list[tuple[str, str, Call]]:
    calls: dict[object, tuple[str, str, Call]] = {}
    for phase, batch, context in _STEPS:
        context = min(context, network.config.context_limit)
        step = DryStep(network, phase, batch, context, fused=True)
        layers = [step.layer(numbers[0]) for numbers in network.layers_by_kind().values()]
        layers += [step.draft_input()] if network.spec.drafting else []
        head = step.head(batch if phase == "decode" else context)
        for launch in (launch for part in (step.embedding, *layers, head) for launch in part):
            for name, call in (*(parts_of(*launch) if each_op else ()), launch):
                calls.setdefault((name, call.kernel, call.specialisation), (name, phase, call))
    return list(calls.values())
