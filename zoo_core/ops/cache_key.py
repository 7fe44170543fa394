"""The key under which `@op` keeps a kernel: the op's arguments, and the code that it calls.

As in Triton's cache, the key covers each function and constant that the op reaches by name. So
after one is patched or defined again, the op makes a new kernel, and no cache has to be cleared.
"""

import dataclasses
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import pydantic
import torch

_LIBRARIES = {"numpy", "pydantic", "pypto", "torch", "transformers", *sys.stdlib_module_names}


def cache_key(define: object, sizes: Mapping[str, object]) -> Hashable:
    """Equal for calls of an op that would emit the same loops."""
    roots = [define]
    arguments = _by_value(sizes, roots)
    return arguments, _reached_from(roots)


def _by_value(value: object, roots: list[object], within: tuple[int, ...] = ()) -> Hashable:
    """A snapshot of an argument. The functions and classes in it are added to `roots`."""
    if id(value) in within:
        return within.index(id(value))
    inner = partial(_by_value, roots=roots, within=(*within, id(value)))
    kind: Any = type(value)
    roots.append(value if isinstance(value, FunctionType | type) else kind)
    match value:
        case float():
            return value.hex()  # -0.0 equals 0.0, and NaN nothing
        case torch.Tensor():
            return value.dtype, value.shape, value.is_meta or inner(value.tolist())
        case np.ndarray():
            return value.dtype, value.shape, value.tobytes()
        case Mapping():
            return kind, *map(inner, value.items())
        case list() | tuple() | set():
            return kind, *map(inner, value)
        case partial():
            return inner((value.func, value.args, value.keywords))
        case MethodType():
            return inner((value.__func__, value.__self__))
        case FunctionType() | ModuleType() | type():
            return value
        case pydantic.BaseModel():
            return kind, inner([value.model_extra, *(getattr(value, n) for n in kind.model_fields)])
    if dataclasses.is_dataclass(value):
        return kind, inner([getattr(value, f.name) for f in dataclasses.fields(value) if f.compare])
    if kind.__hash__ in (None, object.__hash__) and getattr(value, "__dict__", None):
        return kind, inner(vars(value))
    return kind, value if isinstance(value, Hashable) else id(value)


def _reached_from(roots: list[object]) -> tuple[Hashable, ...]:
    """The functions, classes and constants that these use, at any depth, outside libraries."""
    reached: list[Hashable] = []
    seen: dict[int, object] = {}
    while roots:
        value = roots.pop()
        if isinstance(value, int | float | str | torch.dtype):
            reached.append(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, FunctionType | type):
                reached.append(value)
            roots += _used_by(value)
    return tuple(reached)


def _used_by(value: object) -> Iterator[object]:
    if isinstance(value, tuple):
        yield from value
    elif isinstance(value, dict):  # a table of functions counts, but not a cache of results
        yield from (entry for entry in value.values() if isinstance(entry, FunctionType))
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, type):
        if _is_followed(value):
            yield from (*value.__bases__, *(v for n, v in vars(value).items() if n[:2] != "__"))
    elif callable(value) and (wrapped := getattr(value, "__wrapped__", None)):
        yield wrapped
    elif isinstance(value, FunctionType) and _is_followed(value):
        yield from (value.__defaults__, *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it is still empty
                yield cell.cell_contents
        names = _names_in(value.__code__)
        for found in map(value.__globals__.get, names):
            yield from map(vars(found).get, names) if isinstance(found, ModuleType) else [found]


def _is_followed(defined: FunctionType | type) -> bool:
    return str(defined.__module__).partition(".")[0] not in _LIBRARIES


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    nested = (n for inner in code.co_consts if type(inner) is CodeType for n in _names_in(inner))
    return (*dict.fromkeys([*code.co_names, *nested]),)
