"""Watch one graph reach its goals."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault
from zoo_ascend.graph.ir import Body, Graph, Loop, Node, with_bodies
from zoo_runner.validation.coverage import goals
from zoo_runner.validation.coverage.expressions import Symbols, compiled
from zoo_runner.validation.coverage.goals import Goal, ScalarGoal, ValueGoals

Scalar = Callable[[Symbols], int]


@dataclass
class _Path:
    conditions: list[tuple[Scalar, bool]]
    goal: Goal | None
    places: list["_Place"]


@dataclass
class _Place:
    """A body or a loop, with the goals at it and all those inside it."""

    own: list[tuple[ScalarGoal, Scalar]]
    within: set[Goal]
    variable: str = ""
    bounds: Sequence[Scalar] = ()
    paths: Sequence[_Path] = ()


class Probe:
    """Loops, branches and tiles depend only on sizes and tables, so they are followed apart from
    the arithmetic. Clamps and masks depend on values, so their ops are wrapped.
    """

    def __init__(self, graph: Graph, known: set[Goal], reached: set[Goal]) -> None:
        """It adds to both sets. A clamp is known once it runs: until then its path is the goal."""
        self._graph, self._known, self._reached = graph, known, reached
        self._places = [self._place(node) for node in graph.nodes]
        known.update(*(place.within for place in self._places))
        self.watched_graph = replace(graph, nodes=with_bodies(graph.nodes, self._wrapped))

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """After a launch with these arguments."""
        symbols: Symbols = {
            f"ARG_{name}": t.numpy() if t.dtype == torch.int32 and not t.is_meta else t
            for name, t in zip(self._graph.arguments, tensors, strict=True)
        }
        self._visit(self._places, symbols)

    def _place(self, node: Node) -> _Place:
        if not isinstance(node, Loop):
            own = _possible(goals.body_goals(self._graph, node))
            return _Place(own, {scalar.goal for scalar, _ in own})
        own = _possible(goals.loop_goals(self._graph, node))
        paths = [
            _Path(
                [(compiled(condition), wanted) for condition, wanted in branch.conditions],
                goals.branch_goal(self._graph, node, branch) if branch.conditions else None,
                [self._place(inner) for inner in branch.nodes],
            )
            for branch in node.branches
        ]
        within = {scalar.goal for scalar, _ in own} | {path.goal for path in paths if path.goal}
        within = within.union(*(place.within for path in paths for place in path.places))
        bounds = [compiled(bound) for bound in (node.begin, node.end, node.step)]
        return _Place(own, within, node.variable, bounds, paths)

    def _visit(self, places: Iterable[_Place], symbols: Symbols) -> None:
        for place in places:
            place.within -= self._reached
            if place.within:
                self._measure(place, symbols)
                if place.paths:
                    self._iterate(place, symbols)

    def _measure(self, place: _Place, symbols: Symbols) -> None:
        for scalar, value in place.own:
            if scalar.goal in place.within:
                with suppress(KernelFault):  # an empty tile's offset need not be in its table
                    if scalar.least <= value(symbols) <= scalar.most:
                        self._reached.add(scalar.goal)

    def _iterate(self, loop: _Place, symbols: Symbols) -> None:
        for index in range(*(bound(symbols) for bound in loop.bounds)):
            if not any(self._is_open(path) for path in loop.paths):
                return
            symbols[loop.variable] = index
            for path in loop.paths:
                if all(bool(test(symbols)) == wanted for test, wanted in path.conditions):
                    self._reached.update([path.goal] if path.goal else [])
                    self._visit(path.places, symbols)
                    break

    def _is_open(self, path: _Path) -> bool:
        untaken = path.goal is not None and path.goal not in self._reached
        return untaken or any(place.within for place in path.places)

    def _wrapped(self, body: Body) -> Body:
        watched = dict(goals.value_goals(self._graph, body))
        ops = (
            replace(op, attrs={**op.attrs, "wrapper": partial(self._watching, watched[op])})
            if op in watched
            else op
            for op in body.ops
        )
        return replace(body, ops=tuple(ops))

    def _watching(self, pair: ValueGoals, function: Callable[..., Any]) -> Callable[..., Any]:
        both = {pair.binds, pair.passes}

        def run(*operands: Tensor) -> Any:
            result = function(*operands)
            if not both <= self._reached:
                self._known |= both
                binding, real = pair.binding(*operands, result), not result.isnan().all()
                self._reached.update([pair.binds] if real and binding.any() else [])
                self._reached.update([pair.passes] if real and not binding.all() else [])
            return result

        return run


def _possible(scalars: Iterable[ScalarGoal]) -> list[tuple[ScalarGoal, Scalar]]:
    return [(one, compiled(one.expr)) for one in dict.fromkeys(scalars) if one.possible]
