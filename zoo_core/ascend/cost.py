"""PyPTO's cost model of a 910B. Its figures are simulated."""

import csv
import json
import math
import os
import re
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pypto
import torch
from pypto.cost_model import _cost_model_run_once_data_from_host

from zoo_core.ascend.calculator import find_compiler
from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.graph.child import flush_c_streams, run_in_child
from zoo_core.ascend.graph.dtypes import torch_dtype
from zoo_core.ascend.graph.recording import record, to_pypto

_GLOBAL_MEMORY = 15
_CORE_KINDS = {"0": "vector", "1": "cube"}


@dataclass(frozen=True)
class Task:
    core: int
    on_cube: bool
    start: int
    end: int


@dataclass(frozen=True)
class Cost:
    cycles: int
    bytes: int  # to and from global memory, by every task, with ragged tiles counted whole
    edges: int
    swimlane: list[Task]


def simulate(call: Call, trace_stem: Path | None = None) -> Cost:
    """Only the INT32 arguments need values: the rest may be meta tensors.

    With `trace_stem`, also write STEM.perfetto.json and the task graph, STEM.dot.
    """
    find_compiler("the cost model")

    def run(folder: Path) -> Cost:
        _disable_drawing(folder)
        output = record(call, "program")
        stand_ins = [
            _stand_in(tensor, bool(parameter.dynamic_axes))
            for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True)
        ]
        _cost_model_run_once_data_from_host(to_pypto(replace(call, tensors=stand_ins)), [])
        flush_c_streams()
        results = output / "CostModelSimulationOutput"
        with (output / "dyn_topo.txt").open() as file:
            topology = list(csv.DictReader(file, restkey="next"))
        if trace_stem:
            shutil.copy(results / "_simulate.pefetto.trace.json", f"{trace_stem}.perfetto.json")
            Path(f"{trace_stem}.dot").write_text(_task_graph(topology))
        report = (results / "_simulate.stat.report.txt").read_text()
        return Cost(
            cycles=int(re.findall(r"Total Cycles\.*:\s*(\d+)", report)[0]),
            bytes=_bytes_moved(output, topology),
            edges=sum(len(_successors(task)) for task in topology),
            swimlane=_tasks(results / "_simulate.swim.json"),
        )

    return run_in_child(run, f"simulating kernel {call.signature.name}")


def _successors(task: dict[str, Any]) -> list[str]:
    return [other for other in (task["successors"], *task.get("next", ())) if other]


def _task_graph(topology: list[dict[str, Any]]) -> str:
    lines = []
    for task in topology:
        batch, kind = task["seqNo"], _CORE_KINDS.get(task["coreType"], "hub")
        lines.append(f'"{batch}:{task["taskId"]}" [label="{kind} {task["leafIndex"]}"];')
        lines += [f'"{batch}:{task["taskId"]}" -> "{batch}:{n}";' for n in _successors(task)]
    return "\n".join(["digraph tasks {", *lines, "}\n"])


def _tasks(swimlane: Path) -> list[Task]:
    return [
        Task(core["blockIdx"], core["coreType"] == "AIC", task["execStart"], task["execEnd"])
        for core in json.loads(swimlane.read_bytes())
        if core["coreType"] in ("AIC", "AIV")
        for task in core.get("tasks") or ()
    ]


def _disable_drawing(folder: Path) -> None:
    """The simulator runs `python3` on drawing scripts that take seconds, and need matplotlib."""
    pypto.set_global_config("simulation.draw_function_graph", False)
    (folder / "python3").symlink_to("/bin/true")
    os.environ["PATH"] = f"{os.environ['TILE_FWK_OUTPUT_DIR']}:{os.environ.get('PATH', '')}"


def _stand_in(tensor: torch.Tensor, dynamic: bool) -> torch.Tensor:
    """The simulator copies every argument, but reads only integers and dynamic shapes."""
    if tensor.dtype == torch.int32:
        return tensor
    return torch.empty(tensor.shape if dynamic else [1] * tensor.dim(), dtype=tensor.dtype)


def _bytes_moved(output: Path, topology: list[dict[str, Any]]) -> int:
    runs = Counter(int(task["leafHash"]) for task in topology)
    functions = json.loads((output / "program.json").read_bytes())["functions"]
    leaves = {int(function["hash"]): function for function in functions}
    return sum(count * _task_bytes(leaves[leaf]) for leaf, count in runs.items() if leaf)


def _task_bytes(leaf: dict[str, Any]) -> int:
    """An op between global memory and a core moves its largest tile on the core's side."""
    dtypes = {raw["rawmagic"]: torch_dtype(raw["datatype"]) for raw in leaf["rawtensors"]}
    tensors = {tensor["magic"]: tensor for tensor in leaf["tensors"]}
    total = 0
    for op in leaf["operations"]:
        operands = [tensors[magic] for magic in op["ioperands"] + op["ooperands"]]
        on_core = [t for t in operands if t["mem_type"]["asis"] != _GLOBAL_MEMORY]
        if 0 < len(on_core) < len(operands):
            total += max(math.prod(t["shape"]) * dtypes[t["rawtensor"]].itemsize for t in on_core)
    return total
