"""Plant a bug by editing a module's real source, as a slip of the hand would."""

import importlib.util
import inspect
import sys
from pathlib import Path

import pytest

from zoo_core.ops import definition


def plant(
    monkeypatch: pytest.MonkeyPatch, folder: Path, target: str, right: str, wrong: str
) -> None:
    """Replace the function or class "module:name", wherever it is imported, by an edited copy."""
    module_name, name = target.split(":")
    module = importlib.import_module(module_name)
    original = getattr(module, name)
    own = inspect.getsource(original)
    assert right in own, f"{target} no longer contains {right!r}"
    # In a file, because PyPTO parses a kernel's source.
    path = Path(folder) / f"planted_{name}.py"
    path.write_text(inspect.getsource(module).replace(own, own.replace(right, wrong)))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec
    assert spec.loader
    edited = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, edited)
    spec.loader.exec_module(edited)
    for user in [m for key, m in sys.modules.items() if key.startswith("zoo_")]:
        if vars(user).get(name) is original:
            monkeypatch.setattr(user, name, getattr(edited, name))
    # A kernel that was made earlier would keep its trace of the right code.
    kernels = dict(definition._kernels)
    if not own.startswith("@op") and (".ops." in module_name or ".kernels" in module_name):
        package = "" if module_name.startswith("zoo_core.") else module_name.partition(".")[0]
        ops = {key: kernel for key, kernel in kernels.items() if hasattr(kernel, "op")}
        kernels = {k: v for k, v in ops.items() if not v.op.emit.__module__.startswith(package)}
    monkeypatch.setattr(definition, "_kernels", kernels)
