"""A card runs each layer as one kernel, and `emu` its ops one by one. Both must give the same."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_core.errors import KernelError
from zoo_core.plugin.kernel import Kernel
from zoo_core.plugin.step import Tensors
from zoo_runner.execution.launcher import Observer
from zoo_runner.validation.cases.case import Case
from zoo_runner.validation.cases.workload import Schedule, Workload
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.report import Check

# A prompt beside a single token, and then a decode step.
_SCHEDULES = [Schedule(0, (0, 17, 18)), Schedule(0, (0, 1, 2))]


class _Launches(Observer):
    checks = True

    def __init__(self, fused: bool) -> None:
        self.fused = fused
        self.kernels: set[Kernel] = set()
        self.sources: dict[str, str] = {}

    def launching(self, name: str, call: Call) -> None:
        self.kernels.add(call.kernel)
        self.sources[name] = call.signature.source


def fused_checks(case: Case) -> Iterator[Check]:
    """One for each stage of each kind of layer that launches other kernels than those before it."""
    network, seen = case.network, set()
    work = Workload([max(case.workload.texts, key=len)], _SCHEDULES, seed=0)
    for layer, *_ in network.layers_by_kind().values():
        weights = network.weights(case.checkpoint, layer)
        expected = _added(case, work, layer, weights, plain := _Launches(fused=False))
        if (kernels := frozenset(plain.kernels)) in seen:
            continue
        seen.add(kernels)
        try:
            ours = _added(case, work, layer, weights, fused := _Launches(fused=True))
            if fused.kernels == plain.kernels:  # a runner need not fuse
                continue
            errors = {s: float(metrics.relative_l2(ours[s], expected[s]).max()) for s in expected}
            detail = None
        except KernelError as fault:
            errors, detail = dict.fromkeys(expected, torch.inf), str(fault)
        for stage, error in errors.items():
            yield Check(
                layer=layer,
                stage=stage,
                metric="fused against op by op",
                error=error,
                limit=metrics.LOGIC_LIMIT,
                rows=len(expected[stage]),
                detail=detail,
                kernels=plain.sources,
                twin=case.plan.twin,
            )


def _added(
    case: Case, work: Workload, layer: int, weights: Tensors, observer: Observer
) -> dict[str, Tensor]:
    """What each stage adds to the stream."""
    network, stages = case.network, case.network.stages(layer)
    embedding = network.weights(case.checkpoint, "embedding")
    caches = network.new_caches(layer, work.pages, work.slots)
    added = []
    for planned in work.steps():
        step = network.step(planned.chunks)
        streams = [network.runner.embed(embedding, step)]
        with network.launch.observed_by(observer), network.launch.layer():
            for stage in stages.values():
                streams.append(stage(streams[-1], weights, caches, step))
        added.append(torch.stack(streams).diff(dim=0))
    return dict(zip(stages, torch.cat(added, 1), strict=True))
