"""PyPTO parses a kernel from its file, which may have been saved since Python loaded it."""

import inspect
import linecache
import os
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType
from typing import Any

import psutil

from zoo_ascend.graph.adapter import kernels
from zoo_core.errors import ZooError
from zoo_core.plugin.kernel import Kernel

_STARTED = psutil.Process().create_time() - 2  # both clocks are coarse


@cache
def guard_sources() -> None:
    """In a child: make PyPTO's parser refuse a function whose file holds other code by now."""
    kernels.after_reading_a_source(lambda read: _require_loaded_code(inspect.unwrap(read)))


def require_loaded_annotations(kernel: Kernel, tensors: list[Any]) -> None:
    """After a compile. Annotations are no part of a function's code, yet PyPTO parses them too."""
    file = kernels.function_of(kernel).__code__.co_filename
    if not _saved_since_start(file):
        return
    both = kernels.parsed_annotations(kernel), kernels.annotations_of(kernel)
    for tensor, loaded, given in zip(*both, tensors, strict=False):
        if tensor is not given and _layout(tensor) != _layout(loaded):
            raise _changed(file, kernel.jit.__name__)


def _layout(tensor: Any) -> object:
    return [size if type(size) is int else None for size in tensor.shape], tensor.dtype


def _require_loaded_code(function: Callable[..., object]) -> None:
    code = getattr(function, "__code__", None)
    if code is None or not _saved_since_start(code.co_filename):
        return
    # These are the lines that the parser was given, whatever the disk holds a moment later.
    text = "".join(linecache.getlines(code.co_filename))
    if code not in _functions_in(text, code.co_filename):
        raise _changed(code.co_filename, code.co_name)


def _saved_since_start(file: str) -> bool:
    """Older files are not compared: an import hook such as pytest's may have rewritten them."""
    try:
        return os.stat(file).st_ctime > _STARTED
    except OSError:  # a notebook's cell has no file, and PyPTO reports a deleted one
        return False


@cache
def _functions_in(text: str, file: str) -> list[CodeType]:
    try:
        return list(_nested(compile(text, file, "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):
        return []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _changed(file: str, function: str) -> ZooError:
    return ZooError(
        f"{file} has changed since {function} was loaded from it, and PyPTO traces the file, "
        "not the loaded code. Run again to use the new version."
    )
