"""Search for each op's quickest tiling, over the whole grid of batches and contexts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

from zoo_ascend.graph.buffers import single_buffered_tiles
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.platforms import Npu
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_runner.execution.dry_run import DryStep
from zoo_runner.execution.fusion import Launch
from zoo_runner.execution.network import Network
from zoo_runner.execution.tiles import Tiling, TilingKey, retiled
from zoo_runner.profiling.profiling import SWEEPS, Workload, sweep_of
from zoo_runner.tuning.search import WORTH_KEEPING, Choice, launch_times, quickest, search


@dataclass(frozen=True)
class Tuned:
    """Times are geometric means over the grid's launches, in microseconds."""

    kernel: str
    case: TilingKey
    tiling: Tiling  # empty if the op's own choice is the best
    before: float
    after: float
    tried: int
    refused: int  # by the hardware rules or the compiler, for a race, or as it is single-buffered


def tune_model(network: Network, kernel: str | None = None, card: Npu | None = None) -> list[Tuned]:
    """`network` is a dry one, with no tilings applied. A `card`'s clock replaces the measure."""
    cases = _cases(network)
    names = dict.fromkeys(name for launches in cases.values() for name, _ in launches)
    if not names:
        raise ZooError("none of the model's ops offers `tilings`, so there is nothing to try")
    if kernel is not None and kernel not in names:
        raise ZooError(f"no kernel named {kernel!r} can be tuned. These can: {', '.join(names)}")
    return [
        _search(case, launches, card)
        for case, launches in cases.items()
        if kernel is None or any(name == kernel for name, _ in launches)
    ]


def _cases(network: Network) -> dict[TilingKey, list[Launch]]:
    cases: dict[TilingKey, list[Launch]] = defaultdict(list)
    for stage in SWEEPS:
        for point in sweep_of(
            Workload("", stage, 1, 1, ""), None, None, network.config.context_limit
        ):
            step = DryStep(network, stage, point.batch, point.context)
            layers = [step.layer(first) for first, *_ in network.layers_by_kind().values()]
            for name, call in (launch for layer in layers for launch in layer):
                if call.kernel.op and call.kernel.op.tilings:
                    cases[TilingKey.of(call.kernel, len(call.tensors[0]))].append((name, call))
    return cases


def _search(case: TilingKey, launches: Sequence[Launch], card: Npu | None) -> Tuned:
    """Each choice is timed on a whole grid, so it varies one setting at a time."""
    name, first = launches[0]
    op = first.kernel.op
    assert op

    def tiling_of(choice: Choice) -> Tiling:
        return {setting: value for setting, value in choice.items() if value != op.sizes[setting]}

    def microseconds(choice: Choice) -> float | ZooError:
        try:
            times = [*launch_times(_with_tiling(launches, tiling_of(choice)), card)]
        except ZooError as error:
            return error
        problem = next((time for time in times if isinstance(time, ZooError)), None)
        return problem or geometric_mean(time for time in times if isinstance(time, float))

    progress.notice(f"Tuning {name} for {case.rows} rows")
    choices = {s: [*dict.fromkeys([op.sizes[s], *values])] for s, values in op.tilings.items()}
    own, *others = table = search(choices, partial(map, microseconds), most_combinations=0)
    best = quickest(table, WORTH_KEEPING)
    if not (own.microseconds and best and best.microseconds):
        raise ZooError(f"kernel {name} cannot be timed as it is: {own.dropped}")
    refused = sum(one.microseconds is None for one in others)
    times = own.microseconds, best.microseconds
    return Tuned(name, case, tiling_of(best.choice), *times, len(others), refused)


def _with_tiling(launches: Sequence[Launch], tiling: Tiling) -> list[Launch]:
    calls = [
        (name, Call.bind(retiled(call.kernel, tiling), *call.tensors, **call.options))
        for name, call in launches
    ]
    enforce_rules(graph := trace(calls[0][1]))
    if tiling and (warnings := single_buffered_tiles(graph)):
        raise ZooError(warnings[0])
    return calls
