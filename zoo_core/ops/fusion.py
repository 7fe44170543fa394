"""Compose several launches of ops into one kernel.

Every tensor stays an argument, so the kernel computes exactly what its ops would, one by one. An
op that needs another's result starts a new stitch, which is PyPTO's barrier. That also orders two
views of one buffer, which PyPTO cannot know to be the same memory.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pypto

from zoo_core.ascend.graph.call import Call, Kernel, Parameter
from zoo_core.ascend.graph.ir import scalar_sources
from zoo_core.ascend.graph.recording import trace, trace_ahead
from zoo_core.ops.definition import entry_point, remembered
from zoo_core.ops.tiles import Tile, pypto_dtype, tuned

Launch = tuple[str, Call]


@dataclass(frozen=True)
class Part:
    """One op of a fused kernel, and the places of its tensors among that kernel's arguments."""

    name: str
    call: Call  # with no tensors
    arguments: tuple[int, ...]


@dataclass(frozen=True)
class _Effects:
    """What a part does with the fused kernel's arguments."""

    uses: frozenset[int]
    writes: frozenset[int]
    steers_by: frozenset[int]  # PyPTO reads these as it builds a stitch, before any task has run
    is_light: bool  # vector work that fills tiles, so a consumer can wait for just those it needs


def fuse(name: str, launches: Sequence[Launch]) -> Call:
    """One call that does what these do in turn. Each must be of a kernel that `op` made."""
    places: dict[object, int] = {}
    buffers: dict[object, int] = {}
    tensors, parameters, owners, parts = [], [], [], []
    for label, call in launches:
        arguments = []
        for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True):
            buffer = buffers.setdefault(tensor.untyped_storage(), len(buffers))
            view = buffer, tensor.storage_offset(), tensor.shape, parameter.dynamic_axes
            # An op that takes one tensor twice does so to keep PyPTO from seeing a cycle.
            if view not in places or places[view] in arguments:
                places[view] = len(tensors)
                tensors.append(tensor)
                parameters.append(parameter)
                owners.append(buffer)
            arguments.append(places[view])
        parts.append(Part(label, replace(call, tensors=()), tuple(arguments)))
    key = (
        name,
        *owners,
        *[(p.name, p.call.kernel, p.call.specialisation, p.arguments) for p in parts],
    )

    def make() -> Kernel:
        trace_ahead(call for _, call in launches)
        effects = [_effects(call, part) for (_, call), part in zip(launches, parts, strict=True)]
        return _kernel(name, parts, _stitch_numbers(effects, owners), parameters)

    return Call.bind(remembered(key, make), *tensors)


def parts_of(name: str, call: Call) -> list[Launch]:
    """The launches that a fused call stands for. Any other call stands for itself."""
    return [
        (part.name, replace(part.call, tensors=[call.tensors[at] for at in part.arguments]))
        for part in getattr(call.kernel, "parts", ())
    ] or [(name, call)]


def _effects(call: Call, part: Part) -> _Effects:
    graph = trace(call)
    steering = scalar_sources(graph.nodes)
    named = zip(graph.arguments, part.arguments, strict=True)
    opcodes = {op.opcode for body in graph.bodies() for op in body.ops}
    return _Effects(
        uses=frozenset(part.arguments),
        writes=frozenset(part.arguments[index] for index in graph.written_arguments()),
        steers_by=frozenset(at for own, at in named if f"ARG_{own}" in steering),
        is_light=not steering and opcodes.isdisjoint(("A_MUL_B", "INDEX_OUTCAST")),
    )


def _stitch_numbers(effects: Sequence[_Effects], owners: Sequence[int]) -> list[int]:
    """The earliest stitch that each part can join. `owners` has each argument's buffer."""

    def gaps(earlier: _Effects, later: _Effects) -> Iterator[int]:
        for first in earlier.uses:
            for second in (at for at in later.uses if owners[at] == owners[first]):
                if second in later.writes:
                    yield 1
                elif first in earlier.writes:
                    tracked = first == second and second not in later.steers_by
                    yield 0 if tracked and earlier.is_light else 1

    numbers: list[int] = []
    for later in effects:
        before = zip(effects, numbers, strict=False)
        numbers.append(max((n + gap for e, n in before for gap in gaps(e, later)), default=0))
    return numbers


def _kernel(
    name: str, parts: Sequence[Part], stitches: Sequence[int], parameters: Sequence[Parameter]
) -> Kernel:
    def emit(*tensors: Tile) -> None:
        current = 0
        for stitch, part in sorted(zip(stitches, parts, strict=True), key=lambda pair: pair[0]):
            op = part.call.kernel.op
            with pypto.options(pass_options=dict(op.jit_options.get("pass_options", {}))):
                for _ in pypto.loop(1, submit_before_loop=stitch > current):
                    op(*(tensors[at] for at in part.arguments), **part.call.options)
            current = stitch

    types = {f"{p.name}_{at}": _annotation(p) for at, p in enumerate(parameters)}
    identifier = "fused_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    function = entry_point(
        identifier, types, list(types), emit, parts[0].call.kernel.op.emit.__code__
    )
    kernel = pypto.frontend.jit(runtime_options=tuned()["runtime_options"])(function)
    kernel.parts = parts
    return kernel


def _annotation(parameter: Parameter) -> Any:
    assert parameter.dtype
    shape = [
        pypto.DYNAMIC if axis in parameter.dynamic_axes else size or pypto.STATIC
        for axis, size in enumerate(parameter.sizes)
    ]
    return pypto.Tensor(shape, pypto_dtype(parameter.dtype))
