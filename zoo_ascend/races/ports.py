"""How each task's code uses each of its operands, read from a compile's `program.json`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
    """The two that it transposes as it stores, if it does."""


class Ports:
    def __init__(self, functions: Sequence[Json], kernel_source: str) -> None:
        self._leaves = {int(function["hash"]): function for function in functions}
        self._kernel_source = kernel_source
        self.of = cache(self._of)

    def _of(self, leaf: int, attributes: tuple[int, ...]) -> list[Port | None]:
        """A port for each operand, or None if it moves no data. `attributes` has each one's place
        among the task's attributes, by which a copy finds its offsets.
        """
        code = _Leaf(self._leaves[leaf], self._kernel_source)
        return [code.port(*operand, at) for operand, at in zip(code.operands, attributes)]  # noqa: B905


class _Leaf:
    def __init__(self, function: Json, kernel_source: str) -> None:
        self._kernel_source = kernel_source
        self.operands = [(magic, False) for magic, _ in function["incasts"]]
        self.operands += [(magic, True) for magic, _ in function["outcasts"]]
        self._tensors = {tensor["magic"]: tensor for tensor in function["tensors"]}
        self._dtypes = {raw["rawmagic"]: raw["datatype"] for raw in function["rawtensors"]}
        self._users: dict[tuple[int, bool], list[Json]] = defaultdict(list)
        self._copies: dict[int, Json] = {}
        for op in function["operations"]:
            for side, writes in (("ioperands", False), ("ooperands", True)):
                for magic in op[side]:
                    self._users[magic, writes].append(op)
            self._copies |= dict.fromkeys(filter(None, map(_attribute_in, _offsets(op))), op)

    def port(self, magic: int, writes: bool, attribute: int) -> Port | None:
        ops = [op for op in self._users[magic, writes] if op["opcode"] not in _MOVES_NOTHING]
        if not writes:  # a scatter also lists its table as an input, but never reads it
            ops = [op for op in ops if op["opcode"] not in _SCATTERS]
        if not ops:
            return None
        tensor = self._tensors[magic]
        unlogged = (op for op in ops if not any(map(_attribute_in, _offsets(op))))
        op = self._copies.get(attribute) or next(unlogged, ops[0])
        settings = {key.removeprefix("op_attr_"): v for key, v in op.get("op_attr", {}).items()}
        offsets = _offsets(op) or tensor.get("dynoffset", ())
        sizes = _valid_sizes(op) if _offsets(op) else tensor.get("dynvalidshape", ())
        known = {axis for axis, size in enumerate(sizes) if not _is_computed(size)}
        consumers = [user for out in op["ooperands"] for user in self._users[out, False]]
        return Port(
            writes=writes,
            line=self._line_near(op, writes),
            itemsize=torch_dtype(self._dtypes[tensor["rawtensor"]]).itemsize,
            is_atomic=bool(settings.get("atomic_add") or settings.get("accumulate")),
            is_indexed=op["opcode"] in _SCATTERS
            or (op["opcode"] in _GATHERS and op["ioperands"][0] == magic),
            feeds_indices=any(op["ooperands"][0] in _indices_of(user) for user in consumers),
            computed_offsets=frozenset(n for n, at in enumerate(offsets) if _is_computed(at)),
            unknown_sizes=frozenset(range(len(tensor["shape"]))) - known,
            swapped_axes=tuple(settings["shape"]) if op["opcode"] == "TRANSPOSE_MOVEOUT" else (),
        )

    def _line_near(self, op: Json, writes: bool) -> str:
        """A copy that a pass added has no line, so it takes that of the op which it serves."""
        for near in self._dataflow_from(op, writes):
            take_notes(near)
            if near.get("file"):
                return f"{near['file']}:{near['line']}"
        return self._kernel_source

    def _dataflow_from(self, op: Json, backwards: bool) -> Iterator[Json]:
        ops, seen = [op], {op["opmagic"]}
        for near in ops:
            yield near
            for magic in near["ioperands" if backwards else "ooperands"]:
                new = [o for o in self._users[magic, backwards] if o["opmagic"] not in seen]
                seen.update(o["opmagic"] for o in new)
                ops += new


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
