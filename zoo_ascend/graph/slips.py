"""Explain an exception that a kernel's trace raised: its line, the shapes, and the remedy."""

import difflib
import inspect
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import pypto
import torch

from zoo_ascend.graph.adapter import history, notes, release
from zoo_core.errors import Finding

_NOT_THE_KERNELS = (str(Path(__file__).parents[1]), *torch.__path__, "<frozen ")
_MISSING = re.compile(
    r"(?:module 'pypto[\w.]*'|'Tensor' object) has no attribute '(\w+)'"
    r"|cannot import name '(\w+)' from 'pypto|No module named 'pypto\.(\w+)'"
)
_TORCH_CALL = re.compile(r"(\w+)\(\)(?:: argument .* not| received an invalid .*) \(?Tensor")
_LATER_SYNTAX = "Only the new front end of CANN 9.2 takes this."
# Patterns of what PyPTO or Python says. The first that matches gives the remedy.
_REMEDIES = {
    r"real number, not (Tensor|SymbolicScalar)": (
        "Python's math needs a number that is known at the trace. For a tile, use pypto's op."
    ),
    r"SymbolicScalar' object cannot be interpreted as an integer|range\(\) not support": (
        "A dynamic size is known only at the launch. Loop over it with pypto.loop, not range."
    ),
    r"(?i)not concrete value": (
        "A dynamic size or a loop's index is known only at the launch. Use pypto.min and pypto.max "
        "for it, and pypto.cond for an `if` in a helper function."
    ),
    r"shape not support binary operation|requires same shape|(?i:broadcast)": (
        "The operands need one rank, and on each axis one size or 1. A reduction drops its axis "
        "unless it has keepdim=True."
    ),
    r"dtype of input tensors are not same|requires same dtype|data type inconsistent": (
        "PyPTO converts no type by itself. Use pypto.cast."
    ),
    r"tile shape not set": "Call pypto.set_vec_tile_shapes before this line, in the same loop.",
    r"Invalid tile values": "Call pypto.set_cube_tile_shapes before this line, in the same loop.",
    r"32Byte align": "Make the vector tile's last size a multiple of 32 bytes.",
    r"K dimension mismatch": "matmul takes [M, K] and [K, N], or [N, K] with b_trans=True.",
    r"(?s)View\(\): incompatible": (
        "A view's shape must be plain integers. Give a dynamic size in its valid_shape."
    ),
    r"must less than or equal to INT32_MAX": (
        "An op cannot take a tensor that has a dynamic axis. Loop over that axis, and use a view."
    ),
    r"Compare\(\): incompatible": (
        "Compare a tile with a tile or a float. To choose by its values, use pypto.where, not `if`."
    ),
    r"Return annotation is not allowed": "Remove it. Only CANN 9.2 allows `-> None`.",
    r"Return statements are not allowed": "Take the result as an argument, and write `out[:] = y`.",
    r"(While|Break|Continue|FunctionDef|Raise) is not supported": (
        f"{_LATER_SYNTAX} Use pypto.loop and `if`, or move the code to a plain helper function."
    ),
    r"Non-tensor parameter '\w+' must not be a torch": (
        "Annotate it, as in `x: pypto.Tensor([], pypto.DT_FP32)`, and put it before the options."
    ),
}


def explain(error: BaseException, outer: BaseException | None = None) -> Finding:
    """Of the innermost cause, short of `outer`. Its source is empty if no line is the kernel's."""
    errors = list(causes(error, outer))
    frames = [entry for each in errors for entry in traceback.walk_tb(each.__traceback__)]
    own = [(frame, place) for frame, line in frames if (place := _own_place(frame, line))]
    frame, source = own[-1] if own else (None, "")
    said = str(errors[-1]) or type(errors[-1]).__name__
    missing = _MISSING.search(said)
    if missing and (cann := history.LATER_NAMES.get(name := missing[missing.lastindex or 0])):
        problem = f"PyPTO {release.version()} has no `{name}`"
        return Finding("release", source, problem, f"It came with {history.named(cann)}.")
    remedy = _remedy(said, frame)
    shapes = _operands([frame for frame, _ in frames]) or _named_tiles(frame)
    return Finding("trace", source, said, " ".join(filter(None, [shapes, remedy])))


def is_about_pypto(error: BaseException) -> bool:
    """Whether an exception from anywhere in a script is one that `explain` can speak of."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__))
    missing = _MISSING.search(str(error))
    return bool(missing and "pypto" in missing[0]) or any(map(_is_pyptos, files))


def _is_pyptos(file: str) -> bool:
    return file.startswith(f"{pypto.__path__[0]}/")


def causes(error: BaseException, outer: BaseException | None) -> Iterator[BaseException]:
    cause: BaseException | None = error
    while cause is not None and cause is not outer:
        yield cause
        cause = cause.__cause__ or cause.__context__


def _own_place(frame: FrameType, line: int) -> str:
    if place := notes.statement_being_parsed(frame):
        return ":".join(map(str, place))
    file = frame.f_code.co_filename
    return "" if file.startswith((*notes.MACHINERY, *_NOT_THE_KERNELS)) else f"{file}:{line}"


def _remedy(said: str, frame: FrameType | None) -> str:
    if called := _TORCH_CALL.search(said):
        return f"torch cannot compute on a tile. {_op_like(called[1])}"
    if missing := _MISSING.search(said):
        return _op_like(missing[missing.lastindex or 0])
    if keyword := re.search(r"(\w+)\(\) got an unexpected keyword argument '(\w+)'", said):
        return _keywords(*keyword.groups())
    if re.search(r"name '\w+' is not defined", said) and frame:
        if frame.f_code.co_name.startswith("<") and frame.f_code.co_name != "<module>":
            return (
                "PyPTO's parser hides a kernel's variables from a comprehension or a lambda. "
                "Move it to a plain helper function."
            )
        return (
            "If it is a variable of a function around the kernel, write `@pypto.frontend.jit()` "
            "with its brackets."
        )
    return remedy_for(said)


def remedy_for(said: str) -> str:
    """For words of PyPTO's, from its tracer or its compiler. It is empty if none is known."""
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, said)), "")


def _op_like(name: str) -> str:
    if hasattr(pypto, name):
        return f"Write pypto.{name}."
    if cann := history.LATER_NAMES.get(name):
        return f"pypto.{name} came with {history.named(cann)}."
    if name in ("to", "float", "half", "bfloat16", "int", "long", "type", "astype"):
        return "Write pypto.cast, with a type such as pypto.DT_FP32."
    if close := difflib.get_close_matches(name, dir(pypto), n=1, cutoff=0.8):
        return f"Did you mean pypto.{close[0]}?"
    return f"PyPTO has no {name}, so write it out with the ops that it has."


def _keywords(function: str, keyword: str) -> str:
    if cann := history.LATER_OPTIONS.get(keyword):
        return f"`{keyword}` came with {history.named(cann)}."
    if not inspect.isfunction(op := getattr(pypto, function, None)):
        return ""
    return f"pypto.{function} takes {', '.join(inspect.signature(op).parameters)}."


def _operands(frames: list[FrameType]) -> str:
    """The tensors of the innermost call of PyPTO's that has any."""
    for frame in reversed(frames):
        code = frame.f_code
        if _is_pyptos(code.co_filename) and "/frontend/" not in code.co_filename:
            names = code.co_varnames[: code.co_argcount]
            if shapes := [s for name in names if (s := _shape(frame.f_locals.get(name)))]:
                op = "The store" if code.co_name == "__setitem__" else f"`{code.co_name}`"
                return f"{op} was given {' and '.join(shapes)}."
    return ""


def _named_tiles(frame: FrameType | None) -> str:
    """The tensors of the expression that the parser was evaluating."""
    if not frame or frame.f_code.co_name != "<module>":
        return ""
    shapes = {name: _shape(frame.f_locals.get(name)) for name in frame.f_code.co_names}
    named = ", and ".join(f"{name} is {shape}" for name, shape in shapes.items() if shape)
    return named and f"Here {named}."


def _shape(value: object) -> str:
    if not (described := notes.shape_and_type(value)):
        return ""
    sizes = ", ".join("dynamic" if size < 0 else str(size) for size in described[0])
    return f"[{sizes}] {described[1]}"
