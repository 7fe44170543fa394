"""Compose several launches of ops into one kernel.

Every tensor stays an argument, so the kernel computes exactly what its ops would, one by one. An
op that shares a buffer with an earlier one, where either writes it, starts a new stitch. That is
PyPTO's barrier: within a stitch its edges miss dynamic axes, and two views of one buffer.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import pypto
from torch import Tensor

from zoo_ascend.graph.call import Call, Parameter
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_core.ops.definition import entry_point, remembered
from zoo_core.ops.tiles import VECTOR_ROWS, Tile, pypto_dtype, tile_rows_for, tuned
from zoo_core.plugin.kernel import Kernel

Launch = tuple[str, Call]


@dataclass(frozen=True)
class Part:
    """One op of a fused kernel, and the places of its tensors among that kernel's arguments."""

    name: str
    call: Call  # with no tensors
    arguments: tuple[int, ...]
    tile_rows: int  # for as many rows as its first tensor has


@dataclass(frozen=True)
class _Effects:
    """The buffers that a launch touches."""

    uses: frozenset[object]
    writes: frozenset[object]
    steered_by: frozenset[object]  # the control CPU reads these, and waits for no task

    @classmethod
    def of(cls, call: Call) -> "_Effects":
        graph, buffers = trace(call), [tensor.untyped_storage() for tensor in call.tensors]
        return cls(
            uses=frozenset(buffers),
            writes=frozenset(buffers[at] for at in graph.written_arguments()),
            steered_by=frozenset(buffers[at] for at in graph.steering_arguments()),
        )


def fuse_stage(name: str, launches: Sequence[Launch]) -> list[Launch]:
    """The fewest launches that do what these do in turn. None writes a table that steers it."""
    trace_ahead(call for _, call in launches)
    groups: list[list[Launch]] = [[]]
    earlier: list[_Effects] = []
    for launch in launches:
        own = _Effects.of(launch[1])
        if any(own.steered_by & e.writes or own.writes & e.steered_by for e in earlier):
            groups.append([])
            earlier = []
        groups[-1].append(launch)
        earlier.append(own)
    return [group[0] if len(group) == 1 else (name, fuse(name, group)) for group in groups]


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
        parts.append(Part(label, replace(call, tensors=()), tuple(arguments), tile_rows))
    key = (
        name,
        *owners,
        *[(p.name, p.call.kernel, p.call.specialisation, p.arguments) for p in parts],
        *[p.tile_rows for p in parts],
    )

    def make() -> Kernel:
        calls = [call for _, call in launches]
        passes = map(_pass_options, parts, calls)
        steps = zip(_stitch_numbers(calls), parts, passes, strict=True)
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


def _stitch_numbers(calls: Sequence[Call]) -> list[int]:
    """The earliest stitch that each op can join."""
    effects = [_Effects.of(call) for call in calls]
    numbers: list[int] = []
    for later in effects:
        before = zip(effects, numbers, strict=False)
        awaited = (n for e, n in before if e.writes & later.uses or e.uses & later.writes)
        numbers.append(max(awaited, default=-1) + 1)
    return numbers


def _is_rowwise(graph: Graph) -> bool:
    """Whether it is vector work alone, on tiles that do not depend on each other."""
    opcodes = {op.opcode for body in graph.bodies() for op in body.ops}
    return not (opcodes & {"A_MUL_B", "INDEX_OUTCAST"} or graph.steering_arguments())


def _pass_options(part: Part, call: Call) -> dict[str, Any]:
    """With many rows, a task takes several tiles, or scheduling would be the limit."""
    options = dict(part.call.kernel.op.jit_options.get("pass_options", {}))
    if part.tile_rows > VECTOR_ROWS and _is_rowwise(trace(call)):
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
