"""Find out what a pass will do, by running one layer of each kind on shapes alone."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from zoo_ascend.graph.call import Call
from zoo_ascend.platform import Platform
from zoo_core.plugin.ranks import all_reduce_
from zoo_core.plugin.step import Tensors
from zoo_runner.execution.launcher import BoundKernels, LaunchLog
from zoo_runner.execution.network import Network
from zoo_runner.execution.passes.batch import Pass
from zoo_runner.execution.passes.calls import obstacle, tensors_in, variants_in
from zoo_runner.execution.passes.share import Share
from zoo_runner.execution.passes.tables import Tables

_CPU, _META = torch.device("cpu"), torch.device("meta")


@dataclass
class Script:
    """Two passes with equal `calls` differ only in the values of their `tables`."""

    calls: list[Hashable] = field(default_factory=list)
    """Each table's shape, launch, collective and torch call, with all its arguments."""
    tables: list[Tensor] = field(default_factory=list)
    obstacle: str | None = None
    """Why the pass cannot be recorded."""
    hidden: Tensor | None = None
    launches: list[Call] = field(default_factory=list)
    outsiders: list[Tensor] = field(default_factory=list)
    """Those that it reads but does not make. `calls` has their ids, so they must stay alive."""

    @property
    def variants(self) -> set[Hashable]:
        return set().union(*map(variants_in, self.launches))


class _Notes(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.script = Script()
        self._made: dict[int, tuple[int, Tensor]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function.__name__, kwargs or {}
        self.script.obstacle = self.script.obstacle or obstacle(name, args, kwargs)
        result = None if function is all_reduce_ else function(*args, **kwargs)
        if not isinstance(result, int | torch.Size | torch.dtype | torch.device):
            self.note(function, (*args, *kwargs.items()), result)
        return result

    def note(self, what: Hashable, arguments: Sequence[object], result: object) -> None:
        self.script.calls.append((what, *map(self._described, arguments)))
        for tensor in tensors_in(result):
            self._made.setdefault(id(tensor), (len(self._made), tensor))

    def _described(self, value: object) -> Hashable:
        if isinstance(value, Tensor):
            if made := self._made.get(id(value)):
                return made[0]
            self.script.outsiders.append(value)
            return id(value)
        if isinstance(value, tuple | list):
            return (*map(self._described, value),)
        return repr(value)


class _NotedTables(Tables):
    """They are on the host, with their values, which a runner may compute with."""

    def __init__(self, notes: _Notes, bucketed: bool) -> None:
        super().__init__(_CPU, bucketed)
        self._notes = notes

    def _place(self, table: Tensor) -> Tensor:
        self._notes.script.tables.append(table.clone())
        self._notes.note("table", table.shape, table)
        return table


class _Nowhere(Platform):
    name, device = "rehearsal", _META

    def run(self, call: Call, checks: bool = False) -> None:
        """Nothing is computed."""


class _NotedKernels(BoundKernels):
    note: Callable[[Hashable, Sequence[object], object], None]

    def __call__(self, name: str, *tensors: Tensor, **options: object) -> Any:
        with DisableTorchFunction():
            outputs = super().__call__(name, *tensors, **options)
        self.note(name, (*tensors, *options.items()), outputs)
        return outputs


class Rehearsal:
    def __init__(self, network: Network, share: Share) -> None:
        self._launch = _NotedKernels(network.launch.kernels, _Nowhere(), network.launch.tiles)
        self._kind_of = {layer: share.runner.layer_kind(layer) for layer in network.all_layers}
        self._share = Share(
            network.plugin.call("runner_for", spec=network.spec, launch=self._launch),
            share.ranks,
            {part: _shapes(held) for part, held in share.weights.items()},
            {layer: _shapes(held) for layer, held in share.caches.items()},
        )

    def one_of_each_kind(self, layers: Sequence[int]) -> list[int]:
        return sorted({self._kind_of[layer]: layer for layer in reversed(layers)}.values())

    def script(self, work: Pass, earlier: Tensor | None, fused: bool = False) -> Script:
        notes, work = _Notes(), replace(work, layers=self.one_of_each_kind(work.layers))
        self._launch.note = notes.note
        shape = None if earlier is None else earlier.shape
        with notes, self._launch.observed_by(log := LaunchLog(fused)):
            stand_in = None if shape is None else torch.empty(shape, device=_META)
            outputs = self._share.run(work, _NotedTables(notes, work.recurs), stand_in)
        launches = [call for _, call in log.launches]
        return replace(notes.script, hidden=outputs.hidden, launches=launches)


def _shapes(held: Tensors) -> Tensors:
    return {
        name: torch.empty(v.shape, dtype=v.dtype, device=_META) if torch.is_tensor(v) else v
        for name, v in held.items()
    }
