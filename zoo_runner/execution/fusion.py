"""Compose several launches of ops into one kernel.

Every tensor stays an argument, so the kernel computes exactly what its ops would, one by one. An
op that shares a buffer with an earlier one, where either writes it, starts a new stitch. That is
PyPTO's barrier: within a stitch its edges miss dynamic axes, and two views of one buffer.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import pypto
from torch import Tensor

from zoo_ascend.graph.call import Call, Parameter
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_core.ops.definition import entry_point
from zoo_core.ops.tiles import VECTOR_ROWS, Tile, jit_options, pypto_dtype, tile_rows_for
from zoo_core.plugin.kernel import Kernel

Launch = tuple[str, Call]

_MOST_KERNELS = 1024
_FEW_ROWS = 64


@dataclass(frozen=True)
class FusedOp:
    """One op of a fused kernel, and the places of its tensors among that kernel's arguments."""

    name: str
    kernel: Kernel
    specialisation: str
    arguments: tuple[int, ...]
    stitch: int
    vector_batch: int  # how many tiles a task takes, or 0 to leave that to the op
    call: Call = field(compare=False)  # with no tensors


@dataclass(frozen=True, eq=False)
class FusedKernel(Kernel):
    """A kernel that runs several ops."""

    ops: tuple[FusedOp, ...] = ()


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


def launch_starts(launches: Sequence[Launch]) -> list[int]:
    """Where each fused launch must begin, so that none writes a table that steers it."""
    trace_ahead(call for _, call in launches)
    effects, starts = [_Effects.of(call) for _, call in launches], [0]
    for number, own in enumerate(effects):
        earlier = effects[starts[-1] : number]
        if any(own.steered_by & e.writes or own.writes & e.steered_by for e in earlier):
            starts.append(number)
    return starts


def fuse_stages(stages: Sequence[str], launches: Sequence[Launch]) -> list[Launch]:
    """The fewest launches that do what these do in turn.

    `stages` has each launch's stage. A fused launch is named after those that it holds.
    """
    fused = []
    for start, end in pairwise([*launch_starts(launches), len(launches)]):
        name, group = "+".join(dict.fromkeys(stages[start:end])), launches[start:end]
        fused.append(group[0] if len(group) == 1 else (name, fuse(name, group)))
    return fused


def fuse(name: str, launches: Sequence[Launch]) -> Call:
    """One call that does what these do in turn. Each must be of a kernel that `op` made."""
    places: dict[object, int] = {}
    tensors: list[Tensor] = []
    parameters, ops = [], []
    trace_ahead(calls := [call for _, call in launches])
    for (label, call), stitch in zip(launches, _stitch_numbers(calls), strict=True):
        arguments = []
        for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True):
            buffer = tensor.untyped_storage()
            view = buffer, tensor.storage_offset(), tensor.shape, parameter.dynamic_axes
            # An op that takes one tensor twice does so to keep PyPTO from seeing a cycle.
            if view not in places or places[view] in arguments:
                places[view] = len(tensors)
                tensors.append(tensor)
                parameters.append(parameter)
            arguments.append(places[view])
        how = tuple(arguments), stitch, _vector_batch(call), replace(call, tensors=())
        ops.append(FusedOp(label, call.kernel, call.specialisation, *how))
    return Call.bind(_kernel(name, tuple(ops), tuple(parameters)), *tensors)


def parts_of(name: str, call: Call) -> list[Launch]:
    """The launches that a fused call stands for. Any other call stands for itself."""
    if not isinstance(call.kernel, FusedKernel):
        return [(name, call)]
    return [
        (op.name, replace(op.call, tensors=[call.tensors[at] for at in op.arguments]))
        for op in call.kernel.ops
    ]


def _stitch_numbers(calls: Sequence[Call]) -> list[int]:
    """The earliest stitch that each op can join."""
    effects = [_Effects.of(call) for call in calls]
    numbers: list[int] = []
    for later in effects:
        before = zip(effects, numbers, strict=False)
        awaited = (n for e, n in before if e.writes & later.uses or e.uses & later.writes)
        numbers.append(max(awaited, default=-1) + 1)
    return numbers


@lru_cache(_MOST_KERNELS)
def _is_rowwise(graph: Graph) -> bool:
    """Whether it is vector work alone, on tiles that do not depend on each other."""
    opcodes = {op.opcode for body in graph.bodies() for op in body.ops}
    return not (opcodes & {"A_MUL_B", "INDEX_OUTCAST"} or graph.steering_arguments())


def _vector_batch(call: Call) -> int:
    """With many rows, a task takes several tiles, or scheduling would be the limit."""
    rows = tile_rows_for(len(call.tensors[0]))
    return rows // VECTOR_ROWS if rows > _FEW_ROWS and _is_rowwise(trace(call)) else 0


@lru_cache(_MOST_KERNELS)
def _kernel(name: str, ops: tuple[FusedOp, ...], parameters: tuple[Parameter, ...]) -> Kernel:
    def emit(*tensors: Tile) -> None:
        current = 0
        for fused in sorted(ops, key=lambda fused: fused.stitch):
            op = fused.kernel.op
            assert op
            options = dict(op.jit_options.get("pass_options", {}))
            if fused.vector_batch:
                batched = jit_options(vector_batch=fused.vector_batch)["pass_options"]
                options["vec_nbuffer_setting"] = batched["vec_nbuffer_setting"]
            with pypto.options(pass_options=options):
                for _ in pypto.loop(1, submit_before_loop=fused.stitch > current):
                    op.emit_on(*(tensors[at] for at in fused.arguments), **fused.call.options)
            current = fused.stitch

    types = {f"{p.name}_{at}": _annotation(p) for at, p in enumerate(parameters)}
    identifier = "fused_" + re.sub(r"\W", "_", name, flags=re.ASCII)
    first = ops[0].kernel.op
    assert first
    function = entry_point(identifier, types, list(types), emit, first.emit.__code__)
    jit = pypto.frontend.jit(runtime_options=jit_options()["runtime_options"])(function)
    return FusedKernel(jit, ops=ops)


def _annotation(parameter: Parameter) -> Any:
    assert parameter.dtype
    shape = [
        pypto.DYNAMIC if axis in parameter.dynamic_axes else size or pypto.STATIC
        for axis, size in enumerate(parameter.sizes)
    ]
    return pypto.Tensor(shape, pypto_dtype(parameter.dtype))
