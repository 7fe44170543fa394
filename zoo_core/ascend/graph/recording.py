"""Drive PyPTO's front end. All but `trace` change its global state: call them in a child."""

import gzip
import json
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import pypto
from pypto import pypto_impl

from zoo_core.ascend.graph import recovery
from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.graph.child import run_in_child
from zoo_core.ascend.graph.fingerprint import fingerprint
from zoo_core.ascend.graph.ir import Graph
from zoo_core.ascend.graph.parse import parse_program
from zoo_core.host.cache import cache_dir, scratch_dir

# Raise the first number when `recovery` changes what a trace holds.
_TRACES = f"traces/1-pypto-{version('pypto')}"
_STAGES = {
    "graph": pypto.CompStage.TENSOR_GRAPH,
    "passes": pypto.CompStage.EXECUTE_GRAPH,
    "program": pypto.CompStage.ALL_COMPLETE,
}


def record(
    call: Call,
    until: Literal["graph", "passes", "program"],
    prepare: Callable[[list[pypto.Tensor]], None] = lambda tensors: None,
) -> Path:
    """Compile the kernel so far. Returns PyPTO's output folder."""
    kernel = call.kernel
    tensors = to_pypto(call)
    kernel.kwargs = dict(call.options)
    kernel._host_options = {**(kernel._host_options or {}), "compile_stage": _STAGES[until]}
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
    digest = fingerprint(call)
    kept = cache_dir(_TRACES) / f"{digest}.json.gz"
    with suppress(OSError, EOFError, ValueError, zlib.error):
        return parse_program(json.loads(gzip.decompress(kept.read_bytes())), call.signature)
    program = _export(call)
    if digest:
        with suppress(OSError), scratch_dir() as folder:
            (folder / kept.name).write_bytes(gzip.compress(json.dumps(program).encode(), 1))
            (folder / kept.name).replace(kept)
    return parse_program(program, call.signature)


def _export(call: Call) -> dict[str, Any]:
    def export(_: Path) -> tuple[bytes, str]:
        recovery.annotate_ops()
        return (record(call, "graph") / "program.json").read_bytes(), pypto_impl.Dump()

    exported, text_dump = run_in_child(export, f"tracing kernel {call.signature.name}")
    program: dict[str, Any] = json.loads(exported)
    recovery.restore(program, text_dump)
    return program
