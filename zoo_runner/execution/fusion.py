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
from torch import Tensor

from zoo_ascend.graph.call import Call, Parameter
from zoo_ascend.graph.ir import Graph, scalar_sources
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_core.ops.definition import entry_point, remembered
from zoo_core.ops.tiles import VECTOR_ROWS, Tile, pypto_dtype, tile_rows_for, tuned
from zoo_core.plugin.kernel import Kernel

Launch = tuple[str, Call]

_NARROW_COLUMNS = 512


@dataclass(frozen=True)
class Part:
    """One op of a fused kernel, and the places of its tensors among that kernel's arguments."""

    name: str
    call: Call  # with no tensors
    arguments: tuple[int, ...]
    tile_rows: int  # for as many rows as its first tensor has
    short_results: tuple[
        int, ...
    ]  # those of its own tensors that it writes, if one tile holds them


@dataclass(frozen=True)
class _Effects:
    """What a part does with the fused kernel's arguments."""

    uses: frozenset[int]
    writes: frozenset[int]
    steers_by: frozenset[int]  # PyPTO reads these as it builds a stitch, before any task has run
    # Along a dynamic axis PyPTO remembers only the last task that wrote, so within a stitch a
    # reader waits for all of a result only if that is one tile high.
    tracked: frozenset[int]
    # PyPTO adds a dependency edge for each tile that a task loads from a task of its own stitch.
    # Sharing a stitch is quicker than a barrier only while those are few.
    is_rowwise: bool  # vector work alone, on tiles that do not depend on each other
    is_narrow: bool  # a product that takes few tasks, such as a router's
    loads_few_tiles: bool


def fuse(name: str, launches: Sequence[Launch]) -> Call:
    """One call that does what these do in turn. Each must be of a kernel that `op` made."""
    places: dict[object, int] = {}
    buffers: dict[object, int] = {}
    tensors: list[Tensor] = []
    parameters, owners, parts = [], [], []
    trace_ahead(call for _, call in launches)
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
        tile_rows = tile_rows_for(len(call.tensors[0]))
        written = trace(call).written_arguments() if tile_rows <= VECTOR_ROWS else ()
        short = tuple(at for at in written if len(call.tensors[at]) == len(call.tensors[0]))
        parts.append(Part(label, replace(call, tensors=()), tuple(arguments), tile_rows, short))
    key = (
        name,
        *owners,
        *[(p.name, p.call.kernel, p.call.specialisation, p.arguments) for p in parts],
        *[(p.tile_rows, p.short_results) for p in parts],
    )

    def make() -> Kernel:
        effects = [_effects(call, part) for (_, call), part in zip(launches, parts, strict=True)]
        passes = map(_pass_options, parts, effects)
        steps = zip(_stitch_numbers(effects, owners), parts, passes, strict=True)
        return _kernel(name, list(steps), parameters)

    return Call.bind(remembered(key, make), *tensors)


def is_fused(kernel: Kernel) -> bool:
    return hasattr(kernel, "parts")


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
    ops = [op for body in graph.bodies() for op in body.ops]
    matmuls = [op for op in ops if op.opcode == "A_MUL_B"]
    scatters = bool(steering) or any(op.opcode == "INDEX_OUTCAST" for op in ops)
    widest = max(call.tensors[index].shape[-1] for index in graph.written_arguments())
    tracked = (at for at in part.short_results if _is_written_in_one_tile(graph, at))
    return _Effects(
        uses=frozenset(part.arguments),
        writes=frozenset(part.arguments[index] for index in graph.written_arguments()),
        steers_by=frozenset(at for own, at in named if f"ARG_{own}" in steering),
        tracked=frozenset() if scatters else frozenset(part.arguments[at] for at in tracked),
        is_rowwise=not (matmuls or scatters),
        is_narrow=widest <= _NARROW_COLUMNS,
        loads_few_tiles=all(
            op.attrs["cube_tile"][1][1] >= op.inputs[0].shape[-1] for op in matmuls
        ),
    )


def _is_written_in_one_tile(graph: Graph, argument: int) -> bool:
    """Whether one op writes it, `VECTOR_ROWS` rows at a time, and no other axis is dynamic."""
    slots = {slot for slot, index in graph.argument_slots.items() if index == argument}
    stores = [
        op
        for body in graph.bodies()
        for port in body.writes
        if slots.intersection(port.slots)
        for op in body.ops
        if port.value in op.outputs
    ]
    return len(stores) == 1 and all(
        op.inputs[0].shape[0] >= VECTOR_ROWS and -1 not in op.outputs[0].shape[1:] for op in stores
    )


def _stitch_numbers(effects: Sequence[_Effects], owners: Sequence[int]) -> list[int]:
    """The earliest stitch that each part can join. `owners` has each argument's buffer."""

    def gaps(earlier: _Effects, later: _Effects) -> Iterator[int]:
        for first in earlier.uses:
            for second in (at for at in later.uses if owners[at] == owners[first]):
                if second in later.writes:
                    yield 1
                elif first in earlier.writes:
                    tracked = first == second and first in earlier.tracked
                    tracked = tracked and second not in later.steers_by
                    light = earlier.is_rowwise or (earlier.is_narrow and later.is_rowwise)
                    few = light and later.loads_few_tiles
                    yield 0 if tracked and few else 1

    numbers: list[int] = []
    for later in effects:
        before = zip(effects, numbers, strict=False)
        numbers.append(max((n + gap for e, n in before for gap in gaps(e, later)), default=0))
    return numbers


def _pass_options(part: Part, effects: _Effects) -> dict[str, Any]:
    """With many rows, a task takes several tiles, or scheduling would be the limit."""
    options = dict(part.call.kernel.op.jit_options.get("pass_options", {}))
    if effects.is_rowwise and part.tile_rows > VECTOR_ROWS:
        batched = tuned(vector_batch=part.tile_rows // VECTOR_ROWS)["pass_options"]
        options["vec_nbuffer_setting"] = batched["vec_nbuffer_setting"]
    return options


def _kernel(
    name: str, steps: Sequence[tuple[int, Part, dict[str, Any]]], parameters: Sequence[Parameter]
) -> Kernel:
    """Each step is a stitch's number, a part, and its options for PyPTO's passes."""
    parts = [part for _, part, _ in steps]

    def emit(*tensors: Tile) -> None:
        current = 0
        for stitch, part, passes in sorted(steps, key=lambda step: step[0]):
            with pypto.options(pass_options=passes):
                for _ in pypto.loop(1, submit_before_loop=stitch > current):
                    part.call.kernel.op.emit_on(
                        *(tensors[at] for at in part.arguments), **part.call.options
                    )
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
