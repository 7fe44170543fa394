"""Plant a bug by editing a module's real source, as a slip of the hand would."""

import importlib.util
import inspect
import json
import sys
from pathlib import Path

from zoo_core.runtime.checkpoint.reader import SafetensorsCheckpoint


def plant(monkeypatch, folder, target, right, wrong):
    """Replace the function or class `module:name`, wherever it is imported, by an edited copy."""
    monkeypatch.setattr("zoo_core.ops.definition._kernels", {})  # those hold the right code
    module_name, name = target.split(":")
    module = importlib.import_module(module_name)
    original = getattr(module, name)
    own = inspect.getsource(original)
    assert right in own, f"{target} no longer contains {right!r}"
    # In a file, because PyPTO parses a kernel's source.
    path = Path(folder) / f"planted_{name}.py"
    path.write_text(inspect.getsource(module).replace(own, own.replace(right, wrong)))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    edited = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, edited)
    spec.loader.exec_module(edited)
    for user in [m for key, m in sys.modules.items() if key.startswith("zoo_")]:
        if vars(user).get(name) is original:
            monkeypatch.setattr(user, name, getattr(edited, name))


def first_failure(zoo, *arguments):
    status, out, err = zoo("run", *arguments, "--validate", "--json")
    assert status == 1, err or out
    report = json.loads(out)
    assert report["verdict"] == "fail"
    return report["first_failure"]


def misread(monkeypatch, right, wrong):
    """Have the loader read another tensor in place of each with `right` in its name."""
    honest = SafetensorsCheckpoint.read

    def read(self, name, dtype):
        return honest(self, name.replace(right, wrong), dtype)

    monkeypatch.setattr(SafetensorsCheckpoint, "read", read)
