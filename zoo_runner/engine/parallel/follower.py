"""A rank other than the first. It holds its share of each layer, and runs what the lead runs."""

import os
import pickle
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import select_platform
from zoo_core.discovery.registry import Registry
from zoo_core.errors import KernelError, ZooError, first_line
from zoo_core.plugin.layout import Part
from zoo_core.plugin.step import Chunk, Tensors
from zoo_runner.engine.parallel.link import (
    Disconnected,
    Link,
    launched_rank,
    launchers_store,
    ranks_of,
)
from zoo_runner.execution.build import Build
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.graph_runner import GraphRunner
from zoo_runner.execution.launcher import Observer
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Worker

LOST_A_PEER = 3
_SIZES = "--tensor-parallel-size times --data-parallel-size"


@dataclass(frozen=True)
class Assignment:
    """What the lead tells the other ranks, so that they build and open the same model."""

    distribution: str
    entry_point: str
    config: Mapping[str, Any]
    build: Build
    platform: str
    first_device: int | None
    folder: Path
    streaming: bool


class SharedSelections(Observer):
    """Gives every rank the lead's selections, once the lead's own observer has seen them."""

    def __init__(self, own: Observer, link: Link, checks: bool) -> None:
        self._own, self._link, self.checks = own, link, checks

    def launching(self, name: str, call: Call) -> None:
        self._own.launching(name, call)

    def selected(self, name: str, indices: Tensor) -> None:
        self._own.selected(name, indices)
        self._link.copy_from_lead(indices)

    def added(self, branch: Tensor) -> None:
        self._own.added(branch)

    def received(self, name: str, handed: Tensor) -> Tensor:
        self._link.copy_from_lead(handed := self._own.received(name, handed))
        return handed


def follow_if_launched(count: int) -> None:
    """Under torchrun every process runs the same command. All but the first stay in here."""
    if count == 1 or (launched := launched_rank()) is None:
        return
    if launched[1] != count:
        raise ZooError(f"torchrun started {launched[1]} ranks, but {_SIZES} is {count}")
    if launched[0]:
        for number in (signal.SIGINT, signal.SIGTERM):  # the lead drains, then stops the rest
            signal.signal(number, signal.SIG_IGN)
        sys.exit(follow(launchers_store(), launched[0], int(os.environ["LOCAL_RANK"]), local=False))


def follow(store: dist.Store, index: int, card: int, *, local: bool) -> int:
    """Returns an exit status. An error goes to the store, for the lead to report."""
    try:
        Follower(store, index, card, local).obey()
    except Disconnected:
        return LOST_A_PEER
    except Exception as error:
        known = isinstance(error, ZooError)
        message = str(error) if known else f"{type(error).__name__}: {first_line(error)}"
        report = pickle.dumps((isinstance(error, KernelError), message))
        store.set(f"error/{index}", report)
        return 2
    return 0


class Follower:
    """Its public methods are the commands. It knows what it holds by the lead's numbers."""

    def __init__(self, store: dist.Store, index: int, card: int, local: bool) -> None:
        given: Assignment = pickle.loads(store.get("assignment"))
        device = None if given.first_device is None else given.first_device + card
        platform = select_platform(given.platform, device)
        ranks = ranks_of(index, given.build, lambda: self._link)
        plugins = Registry().only(given.distribution).plugins
        plugin = next(p for p in plugins if p.entry_point == given.entry_point)
        self._network = Network(plugin, given.config, given.build, platform, ranks)
        self._checkpoint = self._network.open(given.folder, streaming=given.streaming)
        self._held: dict[int, Any] = {}
        store.set(f"ready/{index}", "")
        self._link: Link = Link(store, index, given.build, platform, local)

    def obey(self) -> None:
        while (command := self._link.receive()) is not None:
            name, arguments, released = command
            for number in released:
                del self._held[number]
            getattr(self, name)(*arguments)
        self._link.close()

    def carry_on(self) -> None:
        """The lead only wanted to know that this rank is there."""

    def load_weights(self, number: int, layer: int) -> None:
        self._held[number] = self._network.weights(self._checkpoint, layer)
        if not self._checkpoint.streaming:
            self._network.keep_constant(self._held[number])

    def new_caches(self, number: int, layer: int, pages: int, sequences: int) -> None:
        self._held[number] = self._network.new_caches(layer, pages, sequences)

    def copy_state(self, numbers: Sequence[int], source: int, target: int, group: int) -> None:
        self._network.copy_state([self._held[number] for number in numbers], source, target, group)

    def new_graph_runner(self, number: int, layers: Mapping[int, tuple[int, int]]) -> None:
        weights: dict[Part, Tensors] = {layer: self._held[w] for layer, (w, _) in layers.items()}
        caches = {layer: self._held[c] for layer, (_, c) in layers.items()}
        self._held[number] = GraphRunner(Worker(self._network, weights, caches))

    def run_batch(self, number: int, batch: ForwardBatch) -> None:
        self._held[number].run(batch)

    def run_stage(
        self,
        stage: tuple[int, str],
        numbers: tuple[int, int],
        shape: Sequence[int],
        chunks: Sequence[Chunk],
        checks: bool,
    ) -> None:
        """In a validation, where the lead may replace a selection with the reference's."""
        network, (weights, caches) = self._network, (self._held[number] for number in numbers)
        run = network.stages(stage[0])[stage[1]]
        observer = SharedSelections(Observer(), self._link, checks)
        self._link.copy_from_lead(hidden := network.platform.blank(shape, torch.float32))
        with network.launch.observed_by(observer):
            run(hidden, weights, caches, network.step(chunks))
