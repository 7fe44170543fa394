"""Recover what `program.json` leaves out: tile shapes, some source lines, and some scalars."""

import re
from typing import Any

from zoo_ascend.graph.adapter.notes import take_notes

_FUNCTION = re.compile(r"^Function \S+\[(\d+)\]")
_OP = re.compile(r" = !(\d+) ")
_TEXT_ATTRIBUTE = re.compile(r"#(SCALAR|DYN_SCALAR)\{([^}]*)\}")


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
        take_notes(function)
        for op in function["operations"]:
            attributes = op["op_attr"] = op.get("op_attr", {}) | take_notes(op)
            text = printed.get((function["funcmagic"], op["opmagic"]), {})
            if "SCALAR" in text and attributes["SCALAR"]["value"] is None:  # JSON has no infinity
                attributes["SCALAR"]["value"] = float(text["SCALAR"])
            if "DYN_SCALAR" in text:
                attributes["DYN_SCALAR"] = text["DYN_SCALAR"]
