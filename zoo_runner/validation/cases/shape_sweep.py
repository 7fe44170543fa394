"""What a model can launch, found by running its runner on shapes alone."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_core.errors import first_line
from zoo_core.plugin.config import flattened
from zoo_core.plugin.kernel import Kernel
from zoo_runner.execution.dry_run import DryPlatform, DryStep
from zoo_runner.execution.network import Network
from zoo_runner.validation.cases.edges import LAST_CHUNK, SHORTEST_REACH
from zoo_runner.validation.cases.twin import LONGEST_REACH, thresholds
from zoo_runner.validation.coverage.tracker import Tracker

_STRIDE = 1024


@dataclass(frozen=True)
class Shape:
    """A step of `batch` sequences, each of which adds `new` tokens to reach `context`."""

    batch: int
    context: int
    new: int = 1


# Small and large in rows and in context, which is what runners choose their kernels by.
SERVING = [Shape(1, 1), Shape(1, 5, 5), Shape(24, 200), Shape(1, 512, 512)]
SERVING += [Shape(1, 32768), Shape(1, 32768, 3)]


@dataclass(frozen=True)
class LayerLaunch:
    layer: int | None
    name: str
    call: Call


class ShapeSweep:
    """It launches the network's own kernels, so what it traces need not be traced again."""

    def __init__(self, network: Network) -> None:
        self._dry = network.on(DryPlatform())
        self.problem: str | None = None
        """Why some step could not be followed."""

    def launches(self, shapes: Iterable[Shape]) -> list[LayerLaunch]:
        """The first launch of each specialisation."""
        distinct: dict[object, LayerLaunch] = {}
        for launch in (launch for shape in shapes for launch in self._step(shape)):
            distinct.setdefault((launch.name, launch.call.specialisation), launch)
        return list(distinct.values())

    def trace_ahead(self, shapes: Iterable[Shape]) -> list[LayerLaunch]:
        launches = self.launches(shapes)
        trace_ahead(launch.call for launch in launches)
        return launches

    def context_needed(self) -> int:
        """Past every threshold in the config, into the second lap of any ring, and past the last
        length at which a loop, branch or clamp of the kernels does something new.
        """
        dry, tracker = self._dry, Tracker()
        limit = dry.config.context_limit
        caches = (cache for layer in dry.all_layers for cache in dry.runner.caches(layer).values())
        rings = (rows for c in caches if (rows := c.rows_per_sequence) and rows <= LONGEST_REACH)
        reach = max([SHORTEST_REACH, *thresholds(dry.spec.config).values(), *rings])
        edges = range(SHORTEST_REACH, min(LONGEST_REACH + 1, limit), _STRIDE)
        shapes = {edge: [Shape(1, edge + LAST_CHUNK, new) for new in (1, 3)] for edge in edges}
        steps = {
            edge: [launch for shape in own for launch in self._step(shape, ends=False)]
            for edge, own in shapes.items()
        }
        trace_ahead(launch.call for launches in steps.values() for launch in launches)
        for edge, launches in steps.items():
            before = set(tracker.reached)
            for launch in launches:
                tracker.launched(launch.name, launch.call)
                tracker.probe(trace(launch.call)).follow(launch.call.tensors)
            if any(goal.kind != "tile" for goal in tracker.reached - before):
                reach = max(reach, edge)
        return min(reach + LAST_CHUNK, limit)

    def layers_needed(self, described: Sequence[tuple[str, ...]]) -> int:
        """How many layers it takes to launch every kernel, and to meet every other difference."""
        firsts = {kernel: layer for layer, own in reversed(self._kernels.items()) for kernel in own}
        layers = {*firsts.values(), *self.layers_that_differ_unseen(described)}
        if self.problem:
            layers = {numbers[0] for numbers in self._dry.layers_by_kind().values()}
        return 1 + max(layers.intersection(self._dry.layers))

    def layers_that_differ_unseen(self, described: Sequence[tuple[str, ...]]) -> set[int]:
        """Those that their kernels may not tell from an earlier one.

        `described` is transformers' description of each layer's parts. A layer counts if it has a
        new part, or if the plugin and transformers disagree on whether it repeats an earlier one.
        """
        alike = {
            b for a, b in combinations(self._kernels, 2) if self._kernels[a] == self._kernels[b]
        }
        listed = flattened(self._dry.spec.config).get("layer_types") or ()
        theirs = described or [(kind,) for kind in listed]
        pairs = [
            (self._dry.runner.layer_kind(n), own)
            for n, own in zip(self._dry.layers, theirs, strict=False)
        ]
        for layer in {pairs.index(pair) for pair in pairs}:
            ours, parts = pairs[layer]
            is_new = not {*parts} <= {part for _, earlier in pairs[:layer] for part in earlier}
            if is_new or any(ours == kind or parts == own for kind, own in pairs[:layer]):
                alike.add(layer)
        return alike

    @cached_property
    def _kernels(self) -> dict[int, set[Kernel]]:
        """Those of the first layer of each kind."""
        launches = list(self._step(Shape(1, 1), ends=False))
        return {
            layer: {launch.call.kernel for launch in launches if launch.layer == layer}
            for layer, *_ in self._dry.layers_by_kind().values()
        }

    def _step(self, shape: Shape, *, ends: bool = True) -> Iterator[LayerLaunch]:
        try:
            yield from self._launches_of(shape, ends)
        except Exception as error:  # a runner may read values, and shapes have none
            self.problem = first_line(error)

    def _launches_of(self, shape: Shape, ends: bool) -> Iterator[LayerLaunch]:
        network = self._dry
        context = min(shape.context, network.config.context_limit)
        new = min(shape.new, context)
        step = DryStep(network, "decode", shape.batch, context, new)
        for layer, *_ in network.layers_by_kind().values():
            yield from (LayerLaunch(layer, *launch) for launch in step.layer(layer))
        if ends:
            joining = step.draft_input() if network.spec.drafting else []
            outside = [*step.embedding, *joining, *step.head(shape.batch * new)]
            yield from (LayerLaunch(None, *launch) for launch in outside)
