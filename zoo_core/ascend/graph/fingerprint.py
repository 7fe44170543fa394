"""A digest of all that a kernel's trace depends on: its code, and everything that code can reach.

It errs on the side of tracing again: whatever it does not understand gives no digest.
"""

import dataclasses
import dis
import enum
import hashlib
import sys
from collections.abc import Iterator
from functools import cached_property, lru_cache
from types import CodeType, FunctionType, ModuleType

import torch

from zoo_core.ascend.graph.call import Call

_PLAIN = (type(None), bool, int, float, str, bytes, range, torch.dtype, torch.Size, type(...))
_FIXED_PACKAGES = ("pypto", "math")  # pypto's version is in the cache folder's name
_IMPURE_BUILTINS = {"open", "input", "eval", "exec", "globals", "__import__", "getattr"}
_METHODS = (staticmethod, classmethod)


class _Unknown(Exception):
    pass


def fingerprint(call: Call) -> str | None:
    walk = _Walk()
    try:
        walk.add((call.kernel._original_func, dict(call.options), call.specialisation))
    except _Unknown:
        return None
    return hashlib.sha256(repr((walk.parts, call.signature)).encode()).hexdigest()


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@lru_cache(maxsize=4096)
def _globals_used(code: CodeType) -> frozenset[str]:
    steps = [step for inner in _codes(code) for step in dis.get_instructions(inner)]
    names = frozenset(step.argval for step in steps if step.opname == "LOAD_GLOBAL")
    if names & _IMPURE_BUILTINS or any(step.opname == "IMPORT_NAME" for step in steps):
        raise _Unknown
    return names


class _Walk:
    def __init__(self) -> None:
        self.parts: list[object] = []
        self._seen: dict[object, int] = {}

    def add(self, value: object) -> None:
        kind = type(value)
        owner = value if isinstance(value, type | FunctionType) else kind
        name = value.__name__ if isinstance(value, ModuleType) else owner.__module__
        if kind in _PLAIN:
            self.parts.append(value)
        elif isinstance(value, ModuleType | type | FunctionType) and _is_fixed(name):
            self.parts.append((name, getattr(value, "__qualname__", "")))
        elif _is_fixed(name) and (isinstance(value, enum.Enum) or hasattr(kind, "__members__")):
            self.parts.append(str(value))
        elif isinstance(value, tuple | list | dict | frozenset) and name == "builtins":
            items = value.items() if isinstance(value, dict) else value
            self.parts.append((kind.__name__, len(value)))
            for item in sorted(items, key=repr) if kind is frozenset else items:
                self.add(item)
        elif isinstance(value, FunctionType | type):
            self._definition(value)
        elif isinstance(value, CodeType):
            self.add((value.co_filename, value.co_name, value.co_code, value.co_consts))
            self.add((value.co_names, value.co_varnames, value.co_freevars, [*value.co_lines()]))
        elif dataclasses.is_dataclass(value):
            self.add((kind, getattr(value, "__dict__", value)))
        else:
            raise _Unknown

    def _definition(self, value: FunctionType | type) -> None:
        if value in self._seen:
            self.parts.append(("again", self._seen[value]))
            return
        self._seen[value] = len(self._seen)
        if isinstance(value, FunctionType):
            self._function(value)
            return
        for base in value.__mro__[:-1]:
            self._members(base)

    def _members(self, kind: type) -> None:
        for name, member in vars(kind).items():
            if isinstance(member, property | cached_property):
                member = member.fget if isinstance(member, property) else member.func
            member = member.__func__ if isinstance(member, _METHODS) else member
            generated = name.startswith(("__", "_abc_")) and not _is_from(member, kind)
            if not generated:
                self.add((name, member))

    def _function(self, function: FunctionType) -> None:
        names = _globals_used(function.__code__)
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError as error:  # not assigned yet
            raise _Unknown from error
        used = {
            name: function.__globals__[name] for name in sorted(names & {*function.__globals__})
        }
        self.add((function.__code__, function.__defaults__, function.__kwdefaults__, cells, used))


def _is_fixed(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _FIXED_PACKAGES


def _is_from(member: object, kind: type) -> bool:
    """Whether it is a method written in the class's own file, not one that a decorator made."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return isinstance(member, FunctionType) and (not file or member.__code__.co_filename == file)
