"""Drive PyPTO's front end. All but `trace` change its global state: call them in a child."""

import json
from collections.abc import Callable
from pathlib import Path

import pypto
from pypto import pypto_impl

from zoo_core.graph import recovery
from zoo_core.graph.call import Call
from zoo_core.graph.child import run_in_child
from zoo_core.graph.ir import Graph
from zoo_core.graph.parse import parse_program


def record(
    call: Call,
    *,
    lower: bool,
    prepare: Callable[[list[pypto.Tensor]], None] = lambda tensors: None,
) -> Path:
    """Record the kernel, with all its passes if `lower`. Returns PyPTO's output folder."""
    kernel = call.kernel
    tensors = to_pypto(call)
    stage = pypto.CompStage.ALL_COMPLETE if lower else pypto.CompStage.TENSOR_GRAPH
    kernel.kwargs = dict(call.options)
    kernel._host_options = {**(kernel._host_options or {}), "compile_stage": stage}
    kernel._runtime_options = {**kernel._runtime_options, "run_mode": int(pypto.RunMode.SIM)}
    kernel._verify_options = None
    kernel._setup_verify_data = lambda tensors: None  # the stock one feeds the interpreter zeros
    pypto_impl.DeviceInit()
    prepare(tensors)
    kernel.compile(tensors)
    return Path(pypto_impl.LogTopFolder())


def to_pypto(call: Call) -> list[pypto.Tensor]:
    kernel = call.kernel
    return list(kernel._convert_tensors_with_metadata(call.tensors, kernel._cached_signature[0]))


def trace(call: Call) -> Graph:
    def export(_: Path) -> tuple[bytes, str]:
        recovery.annotate_ops()
        return (record(call, lower=False) / "program.json").read_bytes(), pypto_impl.Dump()

    exported, text_dump = run_in_child(export, f"tracing kernel {call.signature.name}")
    program = json.loads(exported)
    recovery.restore(program, text_dump)
    return parse_program(program, call.signature)
