"""The first rank. The engine and the validator use it as they would a single device.

Whatever touches a layer is repeated on the other ranks. The embedding and the head stay here.
"""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo_ascend.platforms import Platform
from zoo_core.discovery.registry import Plugin
from zoo_core.errors import KernelError, ZooError, first_line
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.runner import Stage
from zoo_core.plugin.step import Step, Tensors
from zoo_runner.engine.parallel.follower import Assignment, SharedSelections
from zoo_runner.engine.parallel.link import Disconnected, ranks_of
from zoo_runner.engine.parallel.team import Team
from zoo_runner.execution.build import Build
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.graph_runner import GraphRunner
from zoo_runner.execution.graphs import npu
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Outputs, Worker


class _Numbered(dict[str, Any]):
    """Weights or caches of which every other rank holds its own share, under this number."""

    number: int


def _number(tensors: Tensors) -> int:
    assert isinstance(tensors, _Numbered)
    return tensors.number


class LeadNetwork(Network):
    """The other ranks start when a checkpoint is opened, so after every cheap check."""

    _team: Team

    def __init__(
        self, plugin: Plugin, config: Mapping[str, Any], build: Build, platform: Platform
    ) -> None:
        ranks = ranks_of(0, build, lambda: self._team.link)
        super().__init__(plugin, config, build, platform, ranks)
        self._numbers = count()
        self._released: deque[int] = deque()
        self._ended: ZooError | None = ZooError("no checkpoint is open")

    def open(self, folder: Path, *, streaming: bool = False) -> Checkpoint:
        checkpoint, device = super().open(folder, streaming=streaming), self.platform.device
        assignment = Assignment(
            distribution=self.plugin.distribution,
            entry_point=self.plugin.entry_point,
            config=dict(self.spec.config),
            build=self.build,
            platform=self.platform.name,
            first_device=device.index,
            folder=folder.absolute(),
            streaming=streaming,
        )
        self._released = deque()  # these ranks never held what earlier ones did
        self._team, self._ended = Team(assignment, self.platform), None
        self._stop = weakref.finalize(self, _dismiss, self._team)
        return checkpoint

    def check_alive(self) -> None:
        if not self._ended and (failure := self._team.failure()):
            self._abandon(failure)
        if self._ended:
            raise self._ended
        super().check_alive()

    def close(self) -> None:
        if not self._ended:
            self._ended = ZooError("the model is closed")
            self._stop()

    def _abandon(self, cause: ZooError) -> None:
        self._ended = cause
        self._stop.detach()
        self._team.close()

    @contextmanager
    def _together(self, command: str, *arguments: object) -> Iterator[None]:
        """After any error the ranks are out of step, so it ends them all."""
        if self._ended:
            raise self._ended
        try:
            released = [self._released.popleft() for _ in range(len(self._released))]
            self._team.link.send((command, arguments, released))
            yield
            self._wait_for_the_card()
        except Disconnected as error:
            self._abandon(cause := self._team.why_disconnected(str(error)))
            raise cause from error
        except BaseException as error:
            known = isinstance(error, ZooError)
            self._abandon(error if known else ZooError(f"rank 0: {first_line(error)}"))  # type: ignore[arg-type]
            raise

    def _wait_for_the_card(self) -> None:
        if not self.platform.is_card:
            return
        with npu().device(self.platform.device):
            (reached := npu().Event()).record()
        self._team.wait(reached.query)
        try:
            self.platform.synchronize()
        except KernelError as error:  # a collective that lost a rank looks like any other fault
            raise self._team.cause() or error from None

    def _numbered(self, number: int, tensors: Tensors) -> Tensors:
        numbered = _Numbered(tensors)
        numbered.number = number
        weakref.finalize(numbered, self._released.append, number)
        return numbered

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        if not isinstance(part, int):
            return super().weights(checkpoint, part)
        with self._together("load_weights", number := next(self._numbers), part):
            return self._numbered(number, super().weights(checkpoint, part))

    def new_caches(self, layer: int, pages: int, sequences: int) -> Tensors:
        with self._together("new_caches", number := next(self._numbers), layer, pages, sequences):
            return self._numbered(number, super().new_caches(layer, pages, sequences))

    def copy_state(self, caches: Sequence[Tensors], source: int, target: int, group: int) -> None:
        with self._together("copy_state", [*map(_number, caches)], source, target, group):
            super().copy_state(caches, source, target, group)

    def stages(self, layer: int) -> Mapping[str, Stage]:
        return {name: partial(self._run_stage, layer, name) for name in self.runner.stages(layer)}

    def _run_stage(
        self, layer: int, name: str, hidden: Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> Tensor:
        own = self.launch.observer
        inputs = ((_number(weights), _number(caches)), tuple(hidden.shape), step.chunks)
        with (
            self._together("run_stage", (layer, name), *inputs, own.checks),
            self.launch.observed_by(SharedSelections(own, self._team.link, own.checks)),
        ):
            self._team.link.copy_from_lead(hidden)
            return self.runner.stages(layer)[name](hidden, weights, caches, step)


class LeadGraphRunner(GraphRunner):
    """Every other rank has a graph runner of its own, and runs the same batches."""

    def __init__(self, worker: Worker) -> None:
        network = worker.network
        assert isinstance(network, LeadNetwork)
        self._together, self._number = network._together, next(network._numbers)
        layers = {
            n: (_number(worker.weights[n]), _number(held)) for n, held in worker.caches.items()
        }
        with self._together("new_graph_runner", self._number, layers):
            super().__init__(worker)
        weakref.finalize(self, network._released.append, self._number)

    def run(self, batch: ForwardBatch, earlier: Tensor | None = None) -> Outputs:
        with self._together("run_batch", self._number, batch):
            return super().run(batch, earlier)


def _dismiss(team: Team) -> None:
    with suppress(Disconnected):
        team.link.send(None)
    team.close()
