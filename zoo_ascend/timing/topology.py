"""A launch's tasks and their dependencies, from running the kernel's own control flow."""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from zoo_ascend.graph.adapter import process
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import flush_c_streams
from zoo_ascend.graph.ir import scalar_sources
from zoo_ascend.graph.recording import to_pypto, trace
from zoo_ascend.leaves import Lowered
from zoo_core.errors import ZooError

Kind = Literal["cube", "vector", "hub"]  # a hub joins dependencies, and runs on no core
_KINDS: dict[str, Kind] = {"0": "vector", "1": "cube"}


@dataclass(frozen=True)
class Task:
    leaf: int
    kind: Kind
    successors: tuple[int, ...]
    operands: tuple[str, ...]


Stitch = dict[int, Task]
"""A batch of tasks, by their ids. The next batch starts when the last of these has ended."""


def without_data(call: Call) -> Call:
    """The call with meta tensors, but for those whose values steer its loops and addresses."""
    steering = scalar_sources(trace(call).nodes)
    tensors = []
    for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True):
        if f"ARG_{parameter.name}" not in steering:
            tensors.append(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        elif tensor.is_meta:
            raise ZooError(
                f"kernel {call.signature.name} reads sizes or offsets from {parameter.name}, "
                "so that argument needs values: it cannot be a meta tensor"
            )
        else:
            tensors.append(tensor.to("cpu", copy=True))
    return replace(call, tensors=tensors)


def run_control_flow(
    call: Call, output: Path, lowered: Lowered, *, then_simulate: bool = False
) -> list[Stitch]:
    """In a child that has compiled the kernel into `output`, once. The call is `without_data`."""
    stand_ins = [
        _stand_in(tensor, parameter.dynamic_axes) if tensor.is_meta else tensor
        for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True)
    ]
    topology = output / "dyn_topo.txt"
    topology.write_text("")  # a launch with no tasks writes none
    process.run_control_flow(to_pypto(replace(call, tensors=stand_ins)), then_simulate)
    flush_c_streams()
    stitches: dict[str, Stitch] = defaultdict(dict)
    with topology.open() as file:
        for row in csv.DictReader(file, restkey="more"):
            successors = tuple(map(int, filter(None, [row["successors"], *row.get("more", ())])))
            kind = _KINDS.get(row["coreType"], "hub")
            place = int(row["rootHash"]), int(row["opmagic"])
            operands = () if kind == "hub" else lowered.operands[place]
            task = Task(int(row["leafHash"]), kind, successors, operands)
            stitches[row["seqNo"]][int(row["taskId"])] = task
    return list(stitches.values())


def _stand_in(tensor: torch.Tensor, dynamic_axes: frozenset[int]) -> torch.Tensor:
    """PyPTO copies every argument, but the static sizes are already compiled in."""
    shape = [size if axis in dynamic_axes else 1 for axis, size in enumerate(tensor.shape)]
    return torch.zeros(shape, dtype=tensor.dtype)


def as_dot(stitches: list[Stitch]) -> str:
    """The task graph, for Graphviz."""
    lines = []
    leaves: dict[int, int] = {}
    for number, stitch in enumerate(stitches):
        for name, task in stitch.items():
            leaf = leaves.setdefault(task.leaf, len(leaves))
            lines.append(f'"{number}:{name}" [label="{task.kind} {leaf}"];')
            lines += [f'"{number}:{name}" -> "{number}:{other}";' for other in task.successors]
    return "\n".join(["digraph tasks {", *lines, "}\n"])
