"""What a validation sees of one stage as it runs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from zoo_ascend.graph.call import Call
from zoo_core.plugin.kernel import Kernel
from zoo_runner.execution.fusion import parts_of
from zoo_runner.execution.launcher import Observer
from zoo_runner.validation.cases.case import Target
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.diagnosis.inspection import Inspector
from zoo_runner.validation.judging.selections import SelectionJudge


@dataclass
class StageObserver(Observer):
    target: Target
    tracker: Tracker | None
    """None for a twin, whose launches are not the model's own."""
    checks: bool = True
    inspector: Inspector | None = None
    choices: SelectionJudge | None = None
    sources: dict[str, str] = field(default_factory=dict)
    """Each launched kernel's file and line, by its name."""
    kernels: set[Kernel] = field(default_factory=set)
    branches: list[Tensor] = field(default_factory=list)
    """What the runner has reported as added, in this step."""
    handed: Mapping[str, Tensor] = field(default_factory=dict)
    """For a stage that runs alone: what the reference's earlier layers handed to it."""
    _addresses: set[int] = field(default_factory=set)
    _rows: Tensor = field(default_factory=lambda: torch.empty(0))

    def begin_step(self, reference_rows: Tensor) -> None:
        self._rows, self.branches = reference_rows, []
        if self.inspector:
            self.inspector.other_choice = None

    def launching(self, name: str, call: Call) -> None:
        for own, part in parts_of(name, call):
            self.sources[own] = part.signature.source
            self.kernels.add(part.kernel)
            if self.tracker:
                self.tracker.launched(own, part)
        self._addresses.update(map(_address, call.tensors))
        if self.inspector:
            self.inspector.launching(name, call)

    def selected(self, name: str, indices: Tensor) -> None:
        if self.choices:
            self.choices.see(self._rows, name, indices)

    def added(self, branch: Tensor) -> None:
        self.branches.append(branch)

    def received(self, name: str, handed: Tensor) -> Tensor:
        if name not in self.handed:
            return handed
        theirs = self.handed[name][self._rows]
        return functional.pad(theirs, (0, handed.shape[1] - theirs.shape[1])).to(handed)

    def has_used(self, tensors: Iterable[Tensor]) -> bool:
        return not self._addresses.isdisjoint(map(_address, tensors))


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
