"""Drive PyPTO's front end. `record` and `export` change its global state: call them in a child.

A trace is kept only as long as its kernel object, and never on disk, so it cannot be that of
another version of the kernel.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple
from weakref import WeakKeyDictionary

import pypto
import torch

from zoo_ascend.graph import recovery, sources
from zoo_ascend.graph.adapter import kernels, notes, process, spellings
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child, run_in_children, usable_cores
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.parse import parse_program
from zoo_core.errors import ZooError
from zoo_core.plugin.kernel import Jit


class Export(NamedTuple):
    program: bytes  # program.json
    text_dump: str
    settings: str  # for `Graph.settings`
    spellings: dict[str, str]  # those of later releases that the child accepted


_STAGES = {
    "graph": pypto.CompStage.TENSOR_GRAPH,
    "passes": pypto.CompStage.EXECUTE_GRAPH,
    "device code": pypto.CompStage.CODEGEN_INSTRUCTION,
    "program": pypto.CompStage.ALL_COMPLETE,
}

# The options are kept too: one that is known by its address must not hand it on to another.
_traces: WeakKeyDictionary[Jit, dict[str, tuple[Graph, Mapping[str, object]]]]
_traces = WeakKeyDictionary()


def record(
    call: Call,
    until: Literal["graph", "passes", "device code", "program"],
    prepare: Callable[[list[pypto.Tensor]], None] = lambda tensors: None,
) -> Path:
    """Compile the kernel so far. Returns PyPTO's output folder."""
    kernel = call.kernel
    tensors = to_pypto(call)
    kernels.stop_at(kernel, _STAGES[until], call.options)
    sources.guard_sources()
    process.start_device()
    process.new_output_folder()
    # The caller's script may have asked for it, and with no data to verify PyPTO crashes.
    pypto.set_verify_options(enable_pass_verify=False)
    prepare(tensors)
    try:
        kernel.jit.compile(tensors)
    finally:
        sources.require_loaded_annotations(kernel, tensors)
    return process.output_folder()


def to_pypto(call: Call) -> list[pypto.Tensor]:
    """A child cannot use its parent's card, so of a tensor that is there it takes the shape."""
    tensors = [
        t if t.is_cpu else torch.empty(t.shape, dtype=t.dtype, device="meta") for t in call.tensors
    ]
    return kernels.as_pypto_tensors(call.kernel, tensors)


def trace(call: Call) -> Graph:
    """The call's tensor graph. Each specialisation of a kernel is traced once."""
    if not _is_traced(call):
        _keep(call, run_in_child(lambda _: export(call), f"tracing kernel {call.signature.name}"))
    return _traces[call.kernel.jit][call.specialisation][0]


def trace_ahead(calls: Iterable[Call]) -> None:
    """Trace many calls for less than each would cost alone: in one child for each core.

    A call that fails is left for `trace`, which then reports it. Meta tensors will do.
    """
    distinct = {(call.kernel, call.specialisation): call for call in calls}
    new = [call for call in distinct.values() if not _is_traced(call)]
    children = min(usable_cores(), len(new))
    shares = [new[first::children] for first in range(children)]
    jobs = [(partial(_export_until_an_error, share), "tracing kernels") for share in shares]
    with closing(run_in_children(jobs)) as outcomes:
        for share, exports in zip(shares, outcomes, strict=True):
            if not isinstance(exports, ZooError):
                for call, exported in zip(share, exports, strict=False):
                    _keep(call, exported)


def export(call: Call) -> Export:
    notes.annotate_ops()
    with pypto.options("jit_scope"):  # so that the kernel's options end with it
        program = (record(call, "graph") / "program.json").read_bytes()
        return Export(program, process.text_dump(), notes.take_settings(), spellings.USED)


def _export_until_an_error(calls: list[Call], _: Path) -> list[Export]:
    exports = []
    with suppress(Exception):
        for call in calls:
            exports.append(export(call))  # noqa: PERF401
    return exports


def _is_traced(call: Call) -> bool:
    return call.specialisation in _traces.get(call.kernel.jit, ())


def _keep(call: Call, exported: Export) -> None:
    program = json.loads(exported.program)
    recovery.restore(program, exported.text_dump)
    spellings.USED.update(exported.spellings)
    graph = replace(parse_program(program, call.signature), settings=exported.settings)
    _traces.setdefault(call.kernel.jit, {})[call.specialisation] = graph, call.options
