"""Which code a reference's outputs came from, so that stored ones are not trusted blindly."""

import hashlib
import inspect
import re
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

import psutil

import zoo_core.reference
from zoo_core.discovery.registry import Plugin
from zoo_runner.validation.cases import stress

_USES_A_REFERENCE = re.compile(rb"^\s*(from|import) (zoo_core\.reference|transformers)\b", re.M)
_IMPORT = re.compile(rb"^\s*(?:from|import) (?:[^(\n]*\([^)]*\)|.*)", re.M)


def reference_files(plugin: Plugin) -> list[Path]:
    """The plugin's hooks, its modules that use a reference, and those that they import."""
    module = inspect.getmodule(plugin.module)
    assert module
    hooks, package = Path(module.__file__ or ""), sys.modules[module.__name__.partition(".")[0]]
    modules = [
        path for root in getattr(package, "__path__", ()) for path in Path(root).rglob("*.py")
    ]
    found = {path for path in modules if _USES_A_REFERENCE.search(path.read_bytes())} - {hooks}
    pending = list(found)
    while pending:
        words = set(re.findall(rb"\w+", b" ".join(_IMPORT.findall(pending.pop().read_bytes()))))
        imported = {path for path in modules if _name(path).encode() in words} - found - {hooks}
        found |= imported
        pending += imported
    return sorted({hooks, *found})


def _name(module: Path) -> str:
    return module.parent.name if module.stem == "__init__" else module.stem


def digest_of_sources(files: Iterable[Path]) -> str:
    texts = [path.read_bytes().splitlines() for path in files]  # the same on any system
    return hashlib.sha256(repr(texts).encode()).hexdigest()


def reference_identity(plugin: Plugin) -> object | None:
    """All the code that a reference runs; None if some was saved after this process loaded it."""
    files = [
        *reference_files(plugin),
        *sorted(Path(zoo_core.reference.__file__).parent.glob("*.py")),
    ]
    files += [Path(stress.__file__), Path(__file__).with_name("stored.py")]
    if max(path.stat().st_mtime for path in files) > psutil.Process().create_time():
        return None
    return digest_of_sources(files), version("transformers"), version("torch")
