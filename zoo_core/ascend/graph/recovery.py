"""Recover what `program.json` leaves out: tile shapes, some source lines, and some scalars."""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import pypto
from pypto import _controller, pypto_impl
from pypto.frontend.parser import parser

from zoo_core.ascend.graph.printing import annotate_prints

_FUNCTION = re.compile(r"^Function \S+\[(\d+)\]")
_OP = re.compile(r" = !(\d+) ")
_TEXT_ATTRIBUTE = re.compile(r"#(SCALAR|DYN_SCALAR)\{([^}]*)\}")
_MACHINERY = (os.path.dirname(pypto.__file__) + os.sep, contextlib.__file__, __file__)


@cache
def annotate_ops() -> None:
    """In a child, before tracing: have each op carry notes in its unused `backtrace` field."""
    set_location = pypto_impl.SetLocation
    place = ("", 0)

    def located(file: str, line: int, _: str = "", **notes: object) -> None:
        nonlocal place
        place = _kernels_own_line() if file.startswith(_MACHINERY) else (file, line)
        set_location(*place, json.dumps({"vector_tile": pypto_impl.GetVecTile(), **notes}))

    def noting(name: str, notes: Callable[..., dict[str, Any]]) -> None:
        add_op = getattr(pypto_impl, name)

        def add_with_notes(*operands: Any) -> Any:
            located(*place, **notes(*operands))
            result = add_op(*operands)
            pypto_impl.ClearLocation()
            return result

        setattr(pypto_impl, name, add_with_notes)

    pypto_impl.SetLocation = located
    noting("Where", lambda _, *sides: {"scalars": _scalars(sides)})
    for matmul in ("Matmul", "BatchMatmul"):
        noting(matmul, lambda *_: {"cube_tile": pypto_impl.GetCubeTile()[:3]})
    annotate_prints()
    # pypto.cond wants only its caller's line, and inspect.stack() takes a third of a trace.
    _controller.inspect = SimpleNamespace(stack=_callers_caller)


def _scalars(operands: tuple[Any, ...]) -> list[float]:
    scalars = [operand for operand in operands if isinstance(operand, pypto_impl.Element)]
    return [s._get_float_data() if s._is_float() else s._get_signed_data() for s in scalars]


def _callers_caller() -> list[Any]:
    frame = sys._getframe(2)
    return [None, SimpleNamespace(filename=frame.f_code.co_filename, lineno=frame.f_lineno)]


def _kernels_own_line() -> tuple[str, int]:
    """The innermost line outside PyPTO: a helper's, or the statement that the parser is on."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_MACHINERY):
            return file, frame.f_lineno
        if file == parser.__file__ and hasattr(node := frame.f_locals.get("node"), "lineno"):
            return frame.f_locals["self"].source_name(), node.lineno  # type: ignore[union-attr]
        frame = frame.f_back
    return "", 0


def restore(program: dict[str, Any], text_dump: str) -> None:
    """Put the notes, and the scalars that only the text dump has, among each op's attributes."""
    printed: dict[tuple[int, int], dict[str, str]] = {}
    magic = 0
    for line in text_dump.splitlines():
        if header := _FUNCTION.match(line):
            magic = int(header[1])
        elif found := _OP.search(line):
            printed[magic, int(found[1])] = dict(_TEXT_ATTRIBUTE.findall(line))
    for function in program["functions"]:
        for op in function["operations"]:
            attributes = op["op_attr"] = op.get("op_attr", {}) | json.loads(
                op.get("backtrace") or "{}"
            )
            text = printed.get((function["funcmagic"], op["opmagic"]), {})
            if "SCALAR" in text and attributes["SCALAR"]["value"] is None:  # JSON has no infinity
                attributes["SCALAR"]["value"] = float(text["SCALAR"])
            if "DYN_SCALAR" in text:
                attributes["DYN_SCALAR"] = text["DYN_SCALAR"]
