"""Compose several launches of ops into one kernel.

Every tensor stays an argument, so the kernel computes exactly what its ops would, one by one. An
op that shares a buffer with an earlier one, where either writes it, starts a new stitch. That is
PyPTO's barrier: within a stitch its edges miss dynamic axes, and two views of one buffer.
`zoo tune --edges` finds where those edges are enough, and quicker.
"""

import hashlib
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import pypto
from torch import Tensor

from zoo_ascend.graph.call import Call, Parameter
from zoo_ascend.graph.digest import digest_of
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_core.ops.definition import entry_point, parsed_jit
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


class FusionKey(NamedTuple):
    """A fused launch at one batch. The digest changes with anything that its edges depend on."""

    launch: str
    rows: int
    digest: str

    @classmethod
    def of(cls, name: str, launches: Sequence[Launch]) -> "FusionKey":
        buffers: dict[object, int] = {}
        content = []
        for _, call in launches:
            graph, op = trace(call), call.kernel.op
            assert op
            wiring = [buffers.setdefault(t.untyped_storage(), len(buffers)) for t in call.tensors]
            regular = _is_regular(graph)
            shapes = [call.tensors[at].shape for at in graph.written_arguments() if regular]
            code = (digest_of(graph, located=False), op.jit_options) if regular else op.name
            content.append((code, wiring, shapes))
        return cls(name, _rows(launches), hashlib.sha256(repr(content).encode()).hexdigest()[:16])


Edges = Mapping[FusionKey, Sequence[int]]
"""For some launches, the numbers of the ops that wait for edges in place of a barrier."""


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


def fuse_stages(stages: Sequence[str], launches: Sequence[Launch], edges: Edges) -> list[Launch]:
    """The fewest launches that do what these do in turn.

    `stages` has each launch's stage. A fused launch is named after those that it holds.
    """
    fused = []
    for start, end in pairwise([*launch_starts(launches), len(launches)]):
        name, group = "+".join(dict.fromkeys(stages[start:end])), launches[start:end]
        tuned = any((key.launch, key.rows) == (name, _rows(group)) for key in edges)
        own = edges.get(FusionKey.of(name, group), ()) if tuned else ()
        fused.append(group[0] if len(group) == 1 else (name, fuse(name, group, own)))
    return fused


def _rows(launches: Sequence[Launch]) -> int:
    return len(launches[0][1].tensors[0])


def fuse(name: str, launches: Sequence[Launch], edges: Collection[int] = ()) -> Call:
    """One call that does what these do in turn. Each must be of a kernel that `op` made.

    The ops whose numbers are in `edges` wait for PyPTO's edges in place of a barrier. What they
    wait for then has a static shape, and only the race check can tell whether that is enough.
    """
    places: dict[object, int] = {}
    tensors: list[Tensor] = []
    parameters, ops = [], []
    trace_ahead(calls := [call for _, call in launches])
    stitches, static = _stitches(calls, edges)
    for (label, call), stitch in zip(launches, stitches, strict=True):
        arguments = []
        for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True):
            if (buffer := tensor.untyped_storage()) in static and _is_regular(trace(call)):
                parameter = replace(parameter, sizes=(*tensor.shape,), dynamic_axes=frozenset())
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


def possible_edges(launches: Sequence[Launch]) -> list[int]:
    """The ops that would join an earlier stitch if they waited for edges."""
    calls = [call for _, call in launches]
    return [n for n in range(len(calls)) if _stitches(calls, [n]) != _stitches(calls, ())]


def _stitches(calls: Sequence[Call], edges: Collection[int]) -> tuple[list[int], set[object]]:
    """The earliest stitch that each op can join, and the buffers that pass within a stitch."""
    effects = [_Effects.of(call) for call in calls]
    stitches: list[int] = []
    within: set[object] = set()
    for number, own in enumerate(effects):
        shared = (e.writes & own.uses | e.uses & own.writes for e in effects[:number])
        awaited = {earlier: buffers for earlier, buffers in enumerate(shared) if buffers}
        may_join = number in edges and _is_regular(trace(calls[number]))
        joined = [n for n in awaited if may_join and _is_regular(trace(calls[n]))]
        stitches.append(max((stitches[n] + (n not in joined) for n in awaited), default=0))
        within.update(*(awaited[n] for n in joined if stitches[n] == stitches[number]))
    return stitches, within


@lru_cache(_MOST_KERNELS)
def _is_regular(graph: Graph) -> bool:
    """Whether its shapes alone decide its tasks, so that one race check holds for every step."""
    scatters = any(op.opcode == "INDEX_OUTCAST" for body in graph.bodies() for op in body.ops)
    return not (scatters or graph.steering_arguments())


@lru_cache(_MOST_KERNELS)
def _is_rowwise(graph: Graph) -> bool:
    """Whether it is vector work alone, on tiles that do not depend on each other."""
    multiplies = any(op.opcode == "A_MUL_B" for body in graph.bodies() for op in body.ops)
    return _is_regular(graph) and not multiplies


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
    jit = parsed_jit(function, runtime_options=jit_options()["runtime_options"])
    return FusedKernel(jit, ops=ops)


def _annotation(parameter: Parameter) -> Any:
    assert parameter.dtype
    shape = [
        pypto.DYNAMIC if axis in parameter.dynamic_axes else size or pypto.STATIC
        for axis, size in enumerate(parameter.sizes)
    ]
    return pypto.Tensor(shape, pypto_dtype(parameter.dtype))
