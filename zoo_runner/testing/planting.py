"""Plant a bug by editing a module's real source, as a slip of the hand would."""

import importlib.util
import inspect
import sys
from pathlib import Path

import pytest


def plant(
    monkeypatch: pytest.MonkeyPatch, folder: Path, target: str, right: str, wrong: str
) -> None:
    """Replace the function or class "module:name", wherever it is imported, by an edited copy.

    The copy has the text `wrong` in place of `right`, and is written to `folder`.
    """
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
