"""Have a trace keep what `program.json` leaves out. `recovery` reads these notes back."""

import contextlib
import hashlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import FrameType, SimpleNamespace
from typing import Any

import pypto
from pypto import _controller, _utils, pypto_impl
from pypto.frontend.parser import parser

MACHINERY = [os.path.dirname(pypto.__file__) + os.sep, contextlib.__file__, __file__]
"""The files whose lines are never a kernel's own."""
# 0.2.0 gives each op a `backtrace` field that it never uses. 0.2.1 has only the file's name.
_HAS_BACKTRACE = hasattr(pypto_impl, "SetLocation")
_SET, _CLEAR = ("SetLocation", "ClearLocation") if _HAS_BACKTRACE else ("SetSpan", "ClearSpan")
MARK = "#zoo-notes"

_settings: list[object] = []


def take_notes(entry: dict[str, Any]) -> dict[str, Any]:
    """Those of an op or a function in `program.json`, whose file's name is then plain again."""
    if MARK in entry.get("file", ""):
        entry["file"], _, entry["backtrace"] = entry["file"].rpartition(MARK)
    if entry.get("file", "").endswith(".cpp"):  # CANN 9.2's line for an op that it adds itself
        del entry["file"]
    return dict(json.loads(entry.get("backtrace") or "{}"))


@cache
def annotate_ops() -> None:
    """Before tracing: note each op's tile shapes, and its line in the kernel's own source."""
    set_location = getattr(pypto_impl, _SET)
    place = ("", 0)

    def located(file: str, line: int, _: str = "", **notes: object) -> None:
        nonlocal place
        file, line = place = _kernels_own_line() if _is_machinery(file) else (file, line)
        _settings.append(line)  # which places each setting among the ops
        text = json.dumps({"vector_tile": pypto_impl.GetVecTile(), **notes})
        set_location(*((file, line, text) if _HAS_BACKTRACE else (file + MARK + text, line)))

    def noting(name: str, notes: Callable[..., dict[str, Any]]) -> None:
        add_op = getattr(pypto_impl, name)

        def add_with_notes(*operands: Any) -> Any:
            located(*place, **notes(*operands))
            result = add_op(*operands)
            getattr(pypto_impl, _CLEAR)()
            return result

        setattr(pypto_impl, name, add_with_notes)

    setattr(pypto_impl, _SET, located)
    noting("Where", lambda _, *sides: {"scalars": _scalars(sides)})
    for matmul in ("Matmul", "BatchMatmul"):
        noting(matmul, lambda *_: {"cube_tile": pypto_impl.GetCubeTile()[:3]})
    pypto_impl.Assemble = _utils.source_location(pypto_impl.Assemble)  # it notes no line itself
    _annotate_prints()
    _note_settings()
    # pypto.cond wants only its caller's line, and inspect.stack() takes a third of a trace.
    _controller.inspect = SimpleNamespace(stack=_callers_caller)


def take_settings() -> str:
    """A digest of the options and barriers that were set since the last call, and of the rest."""
    standing = {k: v for k, v in pypto.get_current_scope().get_all().items() if "." in k}
    digest = hashlib.sha256(repr((sorted(standing.items()), _settings)).encode()).hexdigest()
    _settings.clear()
    return digest


def _note_settings() -> None:
    def noting(name: str, setting: Callable[..., object]) -> None:
        call = getattr(pypto_impl, name)

        def noted(*args: Any) -> Any:
            _settings.append(setting(*args))
            return call(*args)

        setattr(pypto_impl, name, noted)

    def plain(options: dict[str, Any]) -> str:
        """A tile is an object that prints as its address."""
        return json.dumps(options, default=lambda tile: tile.ToString())

    noting("SetScope", lambda options, *_: plain(options))
    noting("BeginScope", lambda _, options, *__: plain(options))
    noting("RecordLoopFunc", lambda *args: args[4:])  # its unrolling, and submit_before_loop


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
        if not _is_machinery(file):
            return file, frame.f_lineno
        if place := statement_being_parsed(frame):
            return place
        frame = frame.f_back
    return "", 0


def _is_machinery(file: str) -> bool:
    return file.startswith(tuple(MACHINERY))


def statement_being_parsed(frame: FrameType) -> tuple[str, int] | None:
    if frame.f_code.co_filename != parser.__file__:
        return None
    line = getattr(frame.f_locals.get("node"), "lineno", None)
    return None if line is None else (frame.f_locals["self"].source_name(), line)


def shape_and_type(value: object) -> tuple[list[int], str] | None:
    """Of a PyPTO tensor, with -1 for a dynamic size. An op sees its operands unwrapped."""
    tensor: Any = value.base() if isinstance(value, pypto.Tensor) else value
    if not isinstance(tensor, pypto_impl.Tensor) or tensor.IsEmpty():
        return None
    return tensor.GetShape(), tensor.GetDataType().name.removeprefix("DT_")


def _text_of(scalar: Any) -> str:
    return str(scalar.Dump() if hasattr(scalar, "Dump") else scalar)


def _annotate_prints() -> None:
    """Of `pass_verify_print` and `pass_verify_save` only the text is kept, so the rest joins it."""
    print_if, to_file = pypto_impl.PrintIf, pypto_impl.ToFile

    def noted(text: str, condition: Any, scalars: Sequence[Any]) -> str:
        dumped = [_text_of(scalar) for scalar in scalars]
        return json.dumps({"text": text, "condition": _text_of(condition), "scalars": dumped})

    def print_noting(condition: Any, text: str, tensors: Any, scalars: Any) -> None:
        print_if(condition, noted(text, condition, scalars), tensors, scalars)

    def save_noting(tensor: Any, name: str, scalars: Any, condition: Any) -> None:
        to_file(tensor, noted(name, condition, scalars), scalars, condition)

    pypto_impl.PrintIf, pypto_impl.ToFile = print_noting, save_noting
