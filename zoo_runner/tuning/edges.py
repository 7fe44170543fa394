"""Choose between an edge and a barrier before each op of a decode step's fused launches."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from math import inf

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import Emu, Npu
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.host.arguments import whole_number
from zoo_runner.execution.dry_run import DryStep
from zoo_runner.execution.fusion import (
    FusedKernel,
    FusionKey,
    Launch,
    fuse,
    parts_of,
    possible_edges,
)
from zoo_runner.execution.network import Network
from zoo_runner.tuning.kernel import on_the_host
from zoo_runner.tuning.search import launch_times

_CONTEXT = 4100  # ops that depend on it keep their barriers, so one will do
_LARGEST_BATCH = 512
_WORTH_KEEPING = 0.998  # a barrier is under 1% of a whole layer


@dataclass(frozen=True)
class TunedLaunch:
    """Times are in microseconds."""

    key: FusionKey
    edges: list[int]  # the numbers of the ops that are quicker with no barrier before them
    ops: list[str]  # and their names
    before: float
    after: float
    tried: int
    refused: int  # for a race, or by the compiler


def tune_edges(network: Network, batch: int, card: Npu | None = None) -> list[TunedLaunch]:
    """`network` is a dry one, with no edges applied. A `card`'s clock replaces the measure."""
    if whole_number("--edges", batch, 1, _LARGEST_BATCH).bit_count() > 1:
        raise ZooError(f"--edges must be a power of two, as a server's warm-up is, not {batch}")
    context = min(_CONTEXT, network.config.context_limit)
    step = DryStep(network, "decode", batch, context, fused=True)
    fused = (one for first, *_ in network.layers_by_kind().values() for one in step.layer(first))
    named = (
        (name, parts_of(name, call)) for name, call in fused if isinstance(call.kernel, FusedKernel)
    )
    launches = {FusionKey.of(name, parts): parts for name, parts in named}
    return [_search(key, parts, card) for key, parts in launches.items() if possible_edges(parts)]


def _search(key: FusionKey, parts: Sequence[Launch], card: Npu | None) -> TunedLaunch:
    """Time each edge alone. Then add them up, best first, for as long as each still gains."""

    def times(choices: Sequence[Sequence[int]]) -> list[float]:
        launches = [(key.launch, fuse(key.launch, parts, edges)) for edges in choices]
        return [inf if isinstance(t, ZooError) else t for t in launch_times(launches, card)]

    progress.notice(f"Tuning {key.launch} for {key.rows} rows")
    (before,) = launch_times([(key.launch, fuse(key.launch, parts))], card)
    if isinstance(before, ZooError):
        raise ZooError(f"launch {key.launch} cannot be timed as it is: {before}")
    numbers = possible_edges(parts)
    tried = times([[number] for number in numbers])
    edges: list[int] = []
    best = before
    for alone, number in sorted(zip(tried, numbers, strict=True)):
        if alone < _WORTH_KEEPING * before:
            tried += times([[*edges, number]]) if edges else []
            if (together := tried[-1] if edges else alone) < _WORTH_KEEPING * best:
                edges, best = sorted([*edges, number]), together
    if edges:
        _require_the_result_of_its_ops(key.launch, fuse(key.launch, parts, edges))
    names = [parts[number][0] for number in edges]
    return TunedLaunch(key, edges, names, before, best, len(tried), tried.count(inf))


def _require_the_result_of_its_ops(name: str, call: Call) -> None:
    """Static shapes give the ops another trace."""
    progress.status(f"Running {name} on the emulator")
    by_op = replace(call, tensors=[*map(on_the_host, call.tensors)])
    Emu().run(fused := replace(call, tensors=deepcopy(by_op.tensors)))
    for _, part in parts_of(name, by_op):
        Emu().run(part)
    for parameter, *both in zip(call.signature.tensors, fused.tensors, by_op.tensors, strict=True):
        if not torch.equal(*(tensor.view(torch.uint8) for tensor in both)):
            raise ZooError(
                f"with static shapes, launch {name} gives another {parameter.name} than its ops "
                "do, so nothing was written"
            )
