"""Write api.md from the public names' docstrings: python docs/make_api.py"""

import ast
from collections.abc import Iterator
from importlib import import_module
from itertools import pairwise
from pathlib import Path

PAGE = Path(__file__).with_name("api.md")
CORE = PAGE.parent.parent / "zoo_core"
_INTRODUCTION = """# API reference

These are the public names, with their docstrings. Other names may change. The
[plugin guide](plugins.md) shows them at work, and the [glossary](glossary.md) explains the terms.
`python docs/make_api.py` writes this page.

The first release's blocks, such as `zoo_core.ops.Decoder` and `Projection`, still work, and so
do the earlier names of whatever has been renamed. They are left out here."""
_RELEASED = "zoo_core.layers.compat"


def public_modules() -> list[str]:
    ops = sorted(path.stem for path in CORE.glob("ops/[!_]*.py") if "\n__all__" in path.read_text())
    names = ["plugin", "layers", "ops", *(f"ops.{name}" for name in ops), "reference", "testing"]
    return ["zoo_core", *(f"zoo_core.{name}" for name in names)]


def _tree(module: str) -> ast.Module:
    path = CORE.parent.joinpath(*module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def _definitions(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Each name, its statement and its docstring. An assignment's is the string after it."""
    for node, after in pairwise([*body, None]):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            holder = ast.Module([after] if after else [], [])
            yield ast.unparse(target), node, ast.get_docstring(holder) or ""


def find(module: str, name: str) -> tuple[str, ast.stmt, str]:
    """The module that defines a name, its statement and its docstring."""
    tree = _tree(module)
    for defined, node, text in reversed([*_definitions(tree.body)]):  # after any overloads
        if defined == name:
            return module, node, text
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    source = next(i.module for i in imports if name in [alias.name for alias in i.names])
    return find(str(source), name)


def is_released_only(home: str, node: ast.stmt) -> bool:
    """Whether it is a block of the first release, or an earlier name for today's definition."""
    return home == _RELEASED or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Name))


def _signature(name: str, function: ast.FunctionDef) -> str:
    """Without its annotations, which the docstring says better."""
    given = function.args
    for argument in ast.walk(given):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    given.args = [argument for argument in given.args if argument.arg not in ("self", "cls")]
    is_property = any("property" in ast.unparse(d) for d in function.decorator_list)
    return name if is_property else f"{name}({ast.unparse(given)})"


def _entry(name: str, node: ast.stmt, text: str) -> Iterator[str]:
    members = list(_definitions(node.body)) if isinstance(node, ast.ClassDef) else []
    made_by = next((member for own, member, _ in members if own == "__init__"), node)
    yield f"### {name}"
    if isinstance(made_by, ast.FunctionDef):
        yield f"`{_signature(name, made_by)}`"
    yield text
    listed = []
    for own, member, about in members:
        is_field = isinstance(member, ast.AnnAssign)
        if own.startswith("_") and own != "__call__":
            continue
        if isinstance(member, ast.FunctionDef) and (about or own == "forward"):
            own = _signature(own, member)
        elif is_field:
            own = ast.unparse(member).replace("pydantic.", "")
        elif not about:
            continue
        listed.append(f"- `{own}`" + (f": {' '.join(about.split())}" if about else ""))
    if listed:
        yield "\n".join(listed)


def page() -> str:
    parts = [_INTRODUCTION]
    for module in public_modules():
        parts += [f"## {module}", ast.get_docstring(_tree(module)) or ""]
        for name in import_module(module).__all__:
            home, node, text = find(module, name)
            if not is_released_only(home, node):
                parts += _entry(name, node, text)
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
