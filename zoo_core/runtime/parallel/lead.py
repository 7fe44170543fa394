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
from typing import Any, Literal

from torch import Tensor

from zoo_core.ascend.platforms import Platform
from zoo_core.discovery.registry import Plugin
from zoo_core.errors import ZooError, first_line
from zoo_core.plugin.layout import Checkpoint, Part
from zoo_core.plugin.ranks import Ranks
from zoo_core.plugin.runner import Stage
from zoo_core.plugin.step import Step, Tensors
from zoo_core.runtime.build import Build
from zoo_core.runtime.network import Held, Network
from zoo_core.runtime.parallel.follower import Assignment, SharedSelections
from zoo_core.runtime.parallel.link import Disconnected
from zoo_core.runtime.parallel.team import Team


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
        ranks = Ranks(0, build.tensor_parallel_size, self._reduce)
        super().__init__(plugin, config, build, platform, ranks)
        self._numbers = count()
        self._released: deque[int] = deque()
        self._ended: ZooError | None = ZooError("no checkpoint is open")

    def _reduce(self, tensor: Tensor, how: Literal["sum", "max"]) -> None:
        self._team.link.reduce(tensor, how)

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
        self._team, self._ended = Team(assignment, device), None
        self._stop = weakref.finalize(self, _dismiss, self._team)
        return checkpoint

    def check_alive(self) -> None:
        if not self._ended and (failure := self._team.failure()):
            self._abandon(failure)
        if self._ended:
            raise self._ended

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
        except Disconnected as error:
            self._abandon(cause := self._team.why_disconnected(str(error)))
            raise cause from error
        except BaseException as error:
            known = isinstance(error, ZooError)
            self._abandon(error if known else ZooError(f"rank 0: {first_line(error)}"))  # type: ignore[arg-type]
            raise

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

    def copy_state(self, caches: Sequence[Tensors], source: int, target: int) -> None:
        with self._together("copy_state", [_number(held) for held in caches], source, target):
            super().copy_state(caches, source, target)

    def run_layers(self, held: Held, hidden: Tensor, step: Step) -> Tensor:
        numbers = {layer: (_number(w), _number(c)) for layer, (w, c) in held.items()}
        with self._together("run_layers", numbers, hidden.cpu(), step.chunks):
            return super().run_layers(held, hidden, step)

    def stages(self, layer: int) -> Mapping[str, Stage]:
        return {name: partial(self._run_stage, layer, name) for name in self.runner.stages(layer)}

    def _run_stage(
        self, layer: int, name: str, hidden: Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> Tensor:
        own = self.launch.observer
        inputs = ((_number(weights), _number(caches)), hidden.cpu(), step.chunks)
        with (
            self._together("run_stage", (layer, name), *inputs, own.checks),
            self.launch.observed_by(SharedSelections(own, self._team.link, own.checks)),
        ):
            return self.runner.stages(layer)[name](hidden, weights, caches, step)


def _dismiss(team: Team) -> None:
    with suppress(Disconnected):
        team.link.send(None)
    team.close()
