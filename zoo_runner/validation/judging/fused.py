"""A card runs each stage as one kernel, and `emu` its ops one by one. Both must give the same."""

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
    """One for each stage that launches other kernels than those before it."""
    network, seen = case.network, set()
    work = Workload([max(case.workload.texts, key=len)], _SCHEDULES, seed=0)
    for layer, *_ in network.layers_by_kind().values():
        weights = network.weights(case.checkpoint, layer)
        for stage in network.stages(layer):
            expected = _added(case, work, layer, stage, weights, plain := _Launches(fused=False))
            if (kernels := frozenset(plain.kernels)) in seen:
                continue
            seen.add(kernels)
            try:
                ours = _added(case, work, layer, stage, weights, fused := _Launches(fused=True))
                if fused.kernels == plain.kernels:  # a runner need not fuse
                    continue
                error, detail = float(metrics.relative_l2(ours, expected).max()), None
            except KernelError as fault:
                error, detail = torch.inf, str(fault)
            yield Check(
                layer=layer,
                stage=stage,
                metric="fused against op by op",
                error=error,
                limit=metrics.LOGIC_LIMIT,
                rows=len(expected),
                detail=detail,
                kernels=plain.sources,
                twin=case.plan.twin,
            )


def _added(
    case: Case, work: Workload, layer: int, stage: str, weights: Tensors, observer: Observer
) -> Tensor:
    network, added = case.network, []
    embedding = network.weights(case.checkpoint, "embedding")
    caches = network.new_caches(layer, work.pages, work.slots)
    for planned in work.steps():
        step = network.step(planned.chunks)
        hidden = network.runner.embed(embedding, step)
        with network.launch.observed_by(observer):
            added.append(network.stages(layer)[stage](hidden, weights, caches, step) - hidden)
    return torch.cat(added)
