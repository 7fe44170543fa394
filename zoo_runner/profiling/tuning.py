"""Search for each op's quickest tiling, over the whole grid of batches and contexts."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from zoo_ascend.graph.buffers import single_buffered_tiles
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.platforms import Npu
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.execution.dry_run import DryStep
from zoo_runner.execution.fusion import Launch
from zoo_runner.execution.network import Network
from zoo_runner.execution.tiles import Tiling, TilingKey, retiled
from zoo_runner.profiling.kernels import profile_calls
from zoo_runner.profiling.profiling import SWEEPS, Workload, sweep_of

_WORTH_KEEPING = 0.99  # of the best time so far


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


def tune(network: Network, kernel: str | None = None, card: Npu | None = None) -> list[Tuned]:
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
    """One setting at a time, each with the best found so far for the others."""
    name, first = launches[0]
    best: Tiling = {}
    before = least = _microseconds(launches, card)
    tried = refused = 0
    assert first.kernel.op
    for setting, values in first.kernel.op.tilings.items():
        for value in (value for value in values if value != first.kernel.op.sizes[setting]):
            tiling, tried = {**best, setting: value}, tried + 1
            progress.notice(f"Trying {name} for {case.rows} rows with {described(tiling)}")
            try:
                time = _microseconds(_with_tiling(launches, tiling), card)
            except ZooError:
                refused += 1
                continue
            if time < _WORTH_KEEPING * least:
                best, least = tiling, time
    return Tuned(name, case, best, before, least, tried, refused)


def described(tiling: Tiling) -> str:
    return ", ".join(f"{setting}={value}" for setting, value in tiling.items())


def _with_tiling(launches: Sequence[Launch], tiling: Tiling) -> list[Launch]:
    calls = [
        (name, Call.bind(retiled(call.kernel, tiling), *call.tensors, **call.options))
        for name, call in launches
    ]
    enforce_rules(graph := trace(calls[0][1]))
    if warnings := single_buffered_tiles(graph):
        raise ZooError(warnings[0])
    return calls


def _microseconds(launches: Sequence[Launch], card: Npu | None) -> float:
    profiles = profile_calls(launches)  # a compile that fails there cannot spoil this process
    if races := [race for profile in profiles for race in profile.races]:
        raise ZooError(str(races[0]))
    if card and all(clocked := [card.microseconds(call) or 0.0 for _, call in launches]):
        return geometric_mean(clocked)  # the stand-in card has no clock
    return geometric_mean(p.estimate_cycles for p in profiles) / CYCLES_PER_MICROSECOND
