"""Which code a reference's outputs came from, so that stored ones are not trusted blindly."""

import ast
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

import psutil

from zoo_core.discovery.model_hooks import FamilyHooks
from zoo_core.discovery.registry import Plugin

# These decide what a reference is fed, and how its outputs are stored.
_OUR_MODULES = ("zoo_runner.validation.cases.stress", "zoo_runner.validation.expected.stored")
_ALWAYS_INSTALLED = {"torch", "transformers"}
_NOT_DATA = (".py", ".pyc", ".typed", "tiles.json")


class ReferenceCode:
    """All that the hook `reference_forward` can import, found without importing it."""

    def __init__(self, plugin: Plugin) -> None:
        self.files: set[Path] = set()
        self.libraries = set(_ALWAYS_INSTALLED)
        """Installed packages, whose imports are not followed."""
        if isinstance(plugin.module, FamilyHooks):
            module = plugin.module.reference.partition(":")[0]
            self._package = module.partition(".")[0]
            self._follow([module])
        else:
            hook = inspect.unwrap(plugin.module.reference_forward)  # type: ignore[attr-defined]
            self._package = hook.__module__.partition(".")[0]
            self._read(hook.__module__, Path(inspect.getfile(hook)), hook.__name__)
        self.own_files = sorted(f for f in self.files if self._package in f.parts)
        """The plugin's."""
        self._follow(_OUR_MODULES)
        for folder in {
            file.parent for file in self.own_files if file.with_name("__init__.py").exists()
        }:
            self.files |= {
                f for f in folder.iterdir() if f.is_file() and not f.name.endswith(_NOT_DATA)
            }

    def _follow(self, modules: Iterable[str]) -> None:
        for module in modules:
            package, *path = module.split(".")
            # zoo_core itself only forwards names, among them the whole runner's.
            if (
                module == "zoo_core"
                or package in sys.stdlib_module_names
                or not (origin := _origin(package))
            ):
                continue
            is_zoo = package == self._package or package.startswith("zoo_")
            if not is_zoo and {"site-packages", "dist-packages"} & {*origin.parts}:
                self.libraries.add(package)
                continue
            place = origin.parent.joinpath(*path)
            for file in (place.with_suffix(".py"), place / "__init__.py") if path else (origin,):
                if file.suffix == ".py" and file.is_file() and file not in self.files:
                    self._read(module, file)

    def _read(self, module: str, file: Path, hook: str | None = None) -> None:
        self.files.add(file)
        try:
            tree = ast.parse(file.read_bytes())
        except SyntaxError:  # importing it will say so
            return
        package = module if file.stem == "__init__" else module.rpartition(".")[0]
        self._follow(_imports(_used_by(hook, tree) if hook else tree.body, package))

    def identity(self) -> object | None:
        """None if a file was saved after this process started, so may not be what runs."""
        if max(file.stat().st_mtime for file in self.files) > psutil.Process().create_time():
            return None
        return digest_of_sources(sorted(self.files)), [*map(last_edit, sorted(self.libraries))]


def _origin(package: str) -> Path | None:
    spec = find_spec(package) if package.isidentifier() and package != "__main__" else None
    return Path(spec.origin) if spec and spec.has_location and spec.origin else None


def _used_by(hook: str, tree: ast.Module) -> list[ast.stmt]:
    """A module without the functions that the hook never calls, which import the kernels."""
    unused = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    used = [node for node in tree.body if node not in unused.values()]
    used += [unused.pop(hook)] if hook in unused else []
    for node in used:  # it grows as it is read
        names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name)}
        used += [unused.pop(name) for name in names & unused.keys()]
    return used


def _imports(nodes: Iterable[ast.AST], package: str) -> Iterator[str]:
    """Every name that may be a module's."""
    for node in nodes:
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                yield (base := resolve_name("." * level + (module or ""), package))
                yield from (f"{base}.{alias.name}" for alias in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]) if "import" in ast.unparse(
                function
            ):
                yield resolve_name(name, package) if package else name
            case ast.If(test) if ast.unparse(test).endswith("TYPE_CHECKING"):
                yield from _imports(node.orelse, package)
            case _:
                yield from _imports(ast.iter_child_nodes(node), package)


@cache
def last_edit(library: str) -> tuple[str, int]:
    """An upgrade changes it, and so does an edit in place."""
    origin = _origin(library)
    assert origin
    files = origin.parent.rglob("*.py") if origin.stem == "__init__" else [origin]
    return library, max(file.stat().st_mtime_ns for file in files)


def digest_of_sources(files: Iterable[Path]) -> str:
    texts = [path.read_bytes().splitlines() for path in files]  # the same on any system
    return hashlib.sha256(repr(texts).encode()).hexdigest()
