"""Run passes on one rank: replayed where that is possible, and eagerly where it is not."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.errors import first_line
from zoo_core.plugin.layout import Part
from zoo_core.plugin.step import Tensors
from zoo_runner.execution.network import Network
from zoo_runner.execution.passes.batch import Pass
from zoo_runner.execution.passes.graphs import CardGraph, Graph, HostGraph, npu
from zoo_runner.execution.passes.rehearsal import Rehearsal, Script
from zoo_runner.execution.passes.share import Outputs, Share
from zoo_runner.execution.passes.tables import Packed, Tables

_MOST_GRAPHS = 128  # on a card, each takes one of a limited number of streams
_MOST_GRAPH_BYTES = 2**30
_MOST_SIGHTINGS = 4096


@dataclass(frozen=True)
class _Record:
    graph: Graph
    tables: Packed
    earlier: Tensor | None
    script: Script  # keeps the ids in the key from being reused


class Passes:
    """It holds one set of caches, and the graphs that were recorded on them."""

    def __init__(
        self,
        network: Network,
        weights: Mapping[Part, Tensors],
        caches: Mapping[int, Tensors],
    ) -> None:
        """The caches' last page and last slot are those of a batch's fillers."""
        self._network = network
        self._share = Share(network.runner, network.spec.ranks, weights, caches)
        self._records: OrderedDict[Hashable, _Record] = OrderedDict()  # least recently used first
        self._sightings: dict[int, str | None] = {}  # each with what a record ran into
        self.recorded = self.replayed = 0
        self.obstacle: str | None = None
        """Why the latest decode pass could not be recorded."""
        for layer, held in caches.items():
            for name, cache in network.runner.caches(layer).items():
                held[name][-cache.shape(1, 1)[0] :].zero_()

    @cached_property
    def rehearsal(self) -> Rehearsal:
        return Rehearsal(self._network, self._share)

    @cached_property
    def _pool(self) -> object:
        return npu().graph_pool_handle()

    @torch.inference_mode()
    def run(self, work: Pass, earlier: Tensor | None = None) -> Outputs:
        device = self._network.platform.device
        worth_rehearsing = work.recurs or device.type != "cpu"  # on a CPU, uploads cost nothing
        if not worth_rehearsing or (script := self._script(work, earlier)) is None:
            return self._share.run(work, Tables(device), earlier)
        key = tuple(script.calls)
        if work.recurs and (record := self._records.get(key)):
            self._records.move_to_end(key)
            return self._replay(record, script, earlier)
        tables = Packed(script.tables, device, work.recurs)
        if not work.recurs:
            return self._share.run(work, tables, earlier)
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        is_new = (digest := hash(key)) not in self._sightings
        self.obstacle = self._sightings.setdefault(digest, script.obstacle)
        if is_new or self.obstacle:  # a pass that never comes again is not worth a record
            return self._share.run(work, tables, earlier)
        outputs = self._record(work, script, tables, earlier)
        self._sightings[digest] = self.obstacle
        return outputs

    def _script(self, work: Pass, earlier: Tensor | None) -> Script | None:
        try:
            return self.rehearsal.script(work, earlier)
        except Exception as error:  # if it is a fault, the real run will raise it again
            self.obstacle = f"cannot run on shapes alone ({first_line(error)})"
            return None

    def _replay(self, record: _Record, script: Script, earlier: Tensor | None) -> Outputs:
        record.tables.upload(script.tables)
        if record.earlier is not None and earlier is not None:
            record.earlier.copy_(earlier)
        record.graph.replay()
        self.replayed += 1
        return record.graph.outputs

    def _record(
        self, work: Pass, script: Script, tables: Packed, earlier: Tensor | None
    ) -> Outputs:
        platform, fixed = self._network.platform, None if earlier is None else earlier.clone()
        on_host = platform.device.type == "cpu"
        graph = HostGraph(platform) if on_host else CardGraph(platform, self._pool)

        def run() -> Outputs:
            tables.rewind()
            return self._share.run(work, tables, fixed)

        outputs = graph.watch(run)
        self.obstacle = graph.obstacle
        if not tables.as_foreseen or graph.variants != script.variants:
            self.obstacle = "does different work in layers to which it gives one layer_kind"
        if self.obstacle:
            return outputs
        graph.capture(run)
        records = self._records
        records[tuple(script.calls)] = _Record(graph, tables, fixed, script)
        self.recorded += 1
        while len(records) > 1 and (
            len(records) > _MOST_GRAPHS
            or sum(record.graph.nbytes for record in records.values()) > _MOST_GRAPH_BYTES
        ):
            records.popitem(last=False)
        return outputs
