"""Recover what `program.json` leaves out: tile shapes, infinities and some scalars."""

import json
import re
from typing import Any

import pypto
from pypto import pypto_impl

_FUNCTION = re.compile(r"^Function \S+\[(\d+)\]")
_OP = re.compile(r" = !(\d+) ")
_TEXT_ATTRIBUTE = re.compile(r"#(SCALAR|DYN_SCALAR)\{([^}]*)\}")


def annotate_ops() -> None:
    """In a child, before tracing: have each op carry notes in its unused `backtrace` field."""
    set_location, where, place = pypto_impl.SetLocation, pypto_impl.Where, ["", 0]

    def located(file: str, line: int, _: str = "", **notes: object) -> None:
        place[:] = file, line
        set_location(file, line, json.dumps({"vector_tile": pypto.get_vec_tile_shapes(), **notes}))

    def where_noting_scalars(condition: Any, *sides: Any) -> Any:
        scalars = [side for side in sides if isinstance(side, pypto_impl.Element)]
        values = [s._get_float_data() if s._is_float() else s._get_signed_data() for s in scalars]
        located(*place, scalars=values)  # type: ignore[arg-type]
        result = where(condition, *sides)
        pypto_impl.ClearLocation()
        return result

    pypto_impl.SetLocation, pypto_impl.Where = located, where_noting_scalars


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
