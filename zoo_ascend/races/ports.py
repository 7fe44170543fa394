"""How each task's code uses each of its operands, read from a compile's `program.json`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from zoo_ascend.graph.adapter.notes import take_notes
from zoo_ascend.graph.dtypes import torch_dtype

Json = dict[str, Any]

_SCATTERS = {"INDEX_OUTCAST", "INDEX_PUT"}
_GATHERS = {"GATHER", "GATHER_IN_UB", "GATHER_IN_L1"}
_MOVES_NOTHING = {"VIEW", "VIEW_TYPE", "ASSEMBLE", "ASSEMBLE_SSA", "RESHAPE", "NOP", "HUB"}
_EXPRESSION = 1  # the tag of a copy's offset or size that is an expression


@dataclass(frozen=True, eq=False)
class Port:
    """One load or store in a task's code. The runtime's log gives its offsets and sizes."""

    writes: bool
    line: str
    itemsize: int
    is_atomic: bool
    is_indexed: bool
    """Whether it is the table of a gather or a scatter."""
    feeds_indices: bool
    """Whether it loads a scatter's indices."""
    computed_offsets: frozenset[int]
    """The axes whose offset a core computes, and so the log gives as 0."""
    unknown_sizes: frozenset[int]
    """The axes whose valid size the log does not give."""
    swapped_axes: tuple[int, ...]
    """The two that it transposes as it loads. The log has its valid shape transposed too."""


class Ports:
    def __init__(self, functions: Sequence[Json], kernel_source: str) -> None:
        by_hash = {int(function["hash"]): function for function in functions}
        tile_graphs = {f["root_func_magic"]: f for f in functions if "root_func_magic" in f}
        self._leaf = cache(lambda leaf: _Leaf(by_hash[leaf], kernel_source))
        self._tasks = cache(lambda root: {op["opmagic"]: op for op in by_hash[root]["operations"]})
        self._body = cache(
            lambda root: _Dataflow(tile_graphs[by_hash[root]["funcmagic"]], kernel_source)
        )
        self._leaf_port = cache(lambda leaf, *operand: self._leaf(leaf).port(*operand))
        self._at_line = cache(lambda port, line: replace(port, line=line))
        self.of = cache(self._of)

    def _of(self, place: tuple[int, int], attributes: tuple[int, ...]) -> list[Port | None]:
        """A port for each of a task's operands, or None if it moves no data. `attributes` has each
        one's place among the task's attributes, by which a copy finds its offsets.
        """
        task, body = self._tasks(place[0])[place[1]], self._body(place[0])
        ports = []
        for number, magic in enumerate(task["ioperands"] + task["ooperands"]):
            if port := self._leaf_port(int(task["calleehash"]), number, attributes[number]):
                # Equal tasks share one leaf, which has the lines of only the first of them.
                lines = body.lines_of(magic, port.writes, task["subgraphid"])
                if port.line not in lines:
                    port = self._at_line(port, next(iter(lines), body.line))
            ports.append(port)
        return ports


class _Dataflow:
    """A function's ops, by the tensors that they read and write."""

    def __init__(self, function: Json, kernel_source: str) -> None:
        self._kernel_source = kernel_source
        take_notes(function)
        self.line = (
            f"{function['file']}:{function['line']}" if "file" in function else kernel_source
        )
        self.users: dict[tuple[int, bool], list[Json]] = defaultdict(list)
        for op in function["operations"]:
            for side, writes in (("ioperands", False), ("ooperands", True)):
                for magic in op[side]:
                    self.users[magic, writes].append(op)
        self.lines_of = cache(self._lines_of)

    def _lines_of(self, magic: int, writes: bool, subgraph: int) -> list[str]:
        ops = self.users[magic, writes]
        own = [op for op in ops if op["subgraphid"] == subgraph] or ops
        return list(filter(None, (self.line_near(op, writes) for op in own)))

    def line_near(self, op: Json, backwards: bool) -> str:
        """A copy that a pass added has no line of its own, so it takes the nearest op's."""
        ops, seen = [op], {op["opmagic"]}
        for near in ops:
            take_notes(near)
            line = f"{near.get('file')}:{near.get('line')}"
            if near.get("file") and line != self._kernel_source:
                return line
            for magic in near["ioperands" if backwards else "ooperands"]:
                new = [o for o in self.users[magic, backwards] if o["opmagic"] not in seen]
                seen.update(o["opmagic"] for o in new)
                ops += new
        return ""


class _Leaf(_Dataflow):
    def __init__(self, function: Json, kernel_source: str) -> None:
        super().__init__(function, kernel_source)
        self.operands = [(magic, False) for magic, _ in function["incasts"]]
        self.operands += [(magic, True) for magic, _ in function["outcasts"]]
        self._tensors = {tensor["magic"]: tensor for tensor in function["tensors"]}
        self._dtypes = {raw["rawmagic"]: raw["datatype"] for raw in function["rawtensors"]}
        self._copies = {
            _attribute_in(at): op for op in function["operations"] for at in _offsets(op)
        }

    def _views_of(self, magic: int, writes: bool) -> list[int]:
        """The tensor, and the views through which ops reach its memory, as a transpose's do."""
        views, raw = [magic], self._tensors[magic]["rawtensor"]
        for view in views:
            for op in (op for op in self.users[view, writes] if op["opcode"] in _MOVES_NOTHING):
                others = op["ioperands" if writes else "ooperands"]
                views += [
                    m for m in others if m not in views and self._tensors[m]["rawtensor"] == raw
                ]
        return views

    def port(self, number: int, attribute: int) -> Port | None:
        magic, writes = self.operands[number]
        views = self._views_of(magic, writes)
        users = (op for view in views for op in self.users[view, writes])
        ops = [op for op in users if op["opcode"] not in _MOVES_NOTHING]
        if not writes:
            ops = [op for op in ops if not _only_waits_for_its_operand(op)]
        if not ops:
            return None
        tensor = self._tensors[magic]
        unlogged = (op for op in ops if not any(map(_attribute_in, _offsets(op))))
        op = self._copies.get(attribute) or next(unlogged, ops[0])
        settings = {key.removeprefix("op_attr_"): v for key, v in op.get("op_attr", {}).items()}
        offsets = _offsets(op) or tensor.get("dynoffset", ())
        sizes = _valid_sizes(op) if _offsets(op) else tensor.get("dynvalidshape", ())
        known = {axis for axis, size in enumerate(sizes) if not _is_computed(size)}
        consumers = [user for out in op["ooperands"] for user in self.users[out, False]]
        return Port(
            writes=writes,
            line=self.line_near(op, writes),
            itemsize=torch_dtype(self._dtypes[tensor["rawtensor"]]).itemsize,
            is_atomic=bool(settings.get("atomic_add") or settings.get("accumulate")),
            is_indexed=op["opcode"] in _SCATTERS
            or (op["opcode"] in _GATHERS and op["ioperands"][0] in views),
            feeds_indices=any(op["ooperands"][0] in _indices_of(user) for user in consumers),
            computed_offsets=frozenset(n for n, at in enumerate(offsets) if _is_computed(at)),
            unknown_sizes=frozenset(range(len(tensor["shape"]))) - known,
            swapped_axes=tuple(settings["shape"]) if op["opcode"] == "TRANSPOSE_MOVEIN" else (),
        )


def _only_waits_for_its_operand(op: Json) -> bool:
    """A scatter lists its table as an input, and a split-K matmul its zeroed result."""
    return op["opcode"] in _SCATTERS or bool(op.get("op_attr", {}).get("op_attr_gm_acc"))


def _indices_of(op: Json) -> list[int]:
    positions = {"INDEX_OUTCAST": slice(1, 2), "INDEX_PUT": slice(2, None)}
    return list(op["ioperands"][positions.get(op["opcode"], slice(0))])


def _offsets(op: Json) -> list[Any]:
    """A copy's attribute is its direction, its memory and its rank, and then tagged values: the
    offsets, the shape, the whole tensor's shape and, after their count, the valid sizes.
    """
    attribute = op.get("attr", ())
    if op["opcode"] in _MOVES_NOTHING or len(attribute) < 4 or attribute[3] != _EXPRESSION:
        return []
    return list(attribute[4 : 3 + 2 * attribute[2] : 2])


def _valid_sizes(op: Json) -> list[Any]:
    return list(op["attr"][5 + 6 * op["attr"][2] :: 2])


def _attribute_in(offset: Any) -> int | None:
    """Of RUNTIME_COA_GET_PARAM_OFFSET(rank, attribute, axis), as a flat prefix list."""
    is_logged = isinstance(offset, list) and offset[4:5] == ["RUNTIME_COA_GET_PARAM_OFFSET"]
    return int(offset[8]) if is_logged else None


def _is_computed(expression: Any) -> bool:
    return "GetTensorData" in str(expression) or "PARAM_ADDR" in str(expression)
