"""The code of a compiled kernel's tasks, read from `program.json`. PyPTO calls each a leaf."""

import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from zoo_ascend.graph.adapter.notes import take_notes
from zoo_ascend.graph.dtypes import torch_dtype

GLOBAL_MEMORY, VECTOR_BUFFER, L1, L0A, L0B, L0C = 15, 0, 1, 2, 3, 4
_BUFFERS = {L0A: "l0a", L0B: "l0b", L0C: "l0c", L1: "l1", VECTOR_BUFFER: "vector"}
_ROOT, _LEAF = 2, 3


@dataclass(frozen=True)
class Tile:
    memory: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    port: int | None  # which of the task's operands it is, if it is one
    allocation: int
    allocated_bytes: int
    row_stride: int = 0  # the elements in a row of the whole tensor that it is part of

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True)
class TileOp:
    opcode: str
    inputs: tuple[Tile, ...] = ()
    outputs: tuple[Tile, ...] = ()
    flag: tuple[int, int, int] = (0, 0, 0)
    """Of a sync op: the pipe that sets the flag, the pipe that waits for it, and its number."""
    source: str = ""
    """Its file and line. A copy that the compiler added has that of the op which it serves."""
    is_nz: bool = False
    """Whether it moves a tensor that is stored in the cube's own NZ layout."""


Leaf = list[TileOp]


@dataclass(frozen=True)
class Lowered:
    leaves: dict[int, Leaf]  # by hash
    operands: dict[tuple[int, int], tuple[str, ...]]
    """The names of a task's operands, by its loop body's hash and its number there. One leaf may
    serve tasks that have different operands."""


def read_functions(output: Path) -> list[dict[str, Any]]:
    """`output` is a compile's folder."""
    return list(json.loads((output / "program.json").read_bytes())["functions"])


def read_lowered(functions: Sequence[dict[str, Any]]) -> Lowered:
    operands = {}
    for root in (function for function in functions if function["graphtype"] == _ROOT):
        symbols = {raw["rawmagic"]: raw.get("symbol", "") for raw in root["rawtensors"]}
        names = {tensor["magic"]: symbols[tensor["rawtensor"]] for tensor in root["tensors"]}
        for task in root["operations"]:
            own = tuple(names[magic] for magic in task["ioperands"] + task["ooperands"])
            operands[int(root["hash"]), task["opmagic"]] = own
    leaves = {int(f["hash"]): _leaf(f) for f in functions if f["graphtype"] == _LEAF}
    return Lowered(leaves, operands)


def _leaf(function: dict[str, Any]) -> Leaf:
    raws = {raw["rawmagic"]: raw for raw in function["rawtensors"]}
    ports = {magic: n for n, (magic, _) in enumerate(function["incasts"] + function["outcasts"])}
    tiles = {
        tensor["magic"]: Tile(
            memory=tensor["mem_type"]["asis"],
            shape=tuple(tensor["shape"]),
            dtype=torch_dtype(raws[tensor["rawtensor"]]["datatype"]),
            port=ports.get(tensor["magic"]),
            allocation=tensor["mem_id"],
            allocated_bytes=tensor["mem_range"][1] - tensor["mem_range"][0],
            row_stride=raws[tensor["rawtensor"]]["rawshape"][-1],
        )
        for tensor in function["tensors"]
    }
    return [
        TileOp(
            op["opcode"],
            tuple(tiles[magic] for magic in op["ioperands"]),
            tuple(tiles[magic] for magic in op["ooperands"]),
            (
                op["sync_queue"]["pipe_id"],
                op["sync_queue"]["trig_pipe"],
                op["sync_queue"]["event_id"],
            ),
            source,
            bool(op.get("op_attr", {}).get("op_attr_is_nz")),
        )
        for op, source in zip(function["operations"], _sources(function["operations"]), strict=True)
    ]


def _sources(ops: Sequence[dict[str, Any]]) -> list[str]:
    def written_at(op: dict[str, Any]) -> str:
        """A move that the compiler inserts has whichever line was traced last."""
        is_a_move = any(word in op["opcode"] for word in ("COPY_IN", "COPY_OUT", "L1_TO_"))
        take_notes(op)
        file = "" if is_a_move else op.get("file", "")
        return file and f"{file}:{op['line']}"

    sources = [*map(written_at, ops)]
    in_order = list(enumerate(ops))
    # A store takes its line from the op that made its tile, and a load from the first to use it.
    for order, uses, gives in (
        (in_order, "ioperands", "ooperands"),
        (in_order[::-1], "ooperands", "ioperands"),
    ):
        of_tile: dict[int, str] = {}
        for number, op in order:
            sources[number] = sources[number] or next(filter(None, map(of_tile.get, op[uses])), "")
            if sources[number]:
                of_tile |= dict.fromkeys(op[gives], sources[number])
    return sources


def buffer_use(leaves: Iterable[Leaf]) -> dict[str, int]:
    """The most bytes that any task holds in each buffer at one time."""
    peaks = dict.fromkeys(_BUFFERS.values(), 0)
    for leaf in leaves:
        last_use = {(t.memory, t.allocation): op for op in leaf for t in op.inputs + op.outputs}
        live: dict[tuple[int, int], int] = {}
        held: Counter[int] = Counter()
        for op in leaf:
            tiles = {(t.memory, t.allocation): t for t in op.inputs + op.outputs}
            for key, tile in tiles.items():
                if key not in live:
                    live[key] = tile.allocated_bytes
                    held[tile.memory] += tile.allocated_bytes
            for memory, name in _BUFFERS.items():
                peaks[name] = max(peaks[name], held[memory])
            for key, tile in tiles.items():
                if last_use[key] is op:
                    held[tile.memory] -= live.pop(key)
    return peaks
