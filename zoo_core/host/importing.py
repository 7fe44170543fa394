"""Import pypto without its side effects on the process."""

import importlib.util
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from zoo_core.errors import ZooError, first_line
from zoo_core.host import versions

_INSTALL = "pip install pypto==0.2.0"
_BUILD_NEEDS = "pybind11 2.13.6 or later, Python.h, g++ and the system's cmake"
_MOST_CHARACTERS = 600


def import_pypto() -> ModuleType:
    if "pypto" in sys.modules:
        _undo_debug_logging()
    else:
        _import_quietly()
    return sys.modules["pypto"]


def _import_quietly() -> None:
    _refuse_the_other_pypto()
    # pypto calls logging.basicConfig(DEBUG), which does nothing while the root has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        with _files_diverted():
            importlib.import_module("pypto")
    except Exception as error:  # CANN's copy builds a part of itself as it loads
        raise ZooError(_why_not(error)) from error
    finally:
        logging.root.removeHandler(placeholder)


def _why_not(error: Exception) -> str:
    """pip can mend only its own copy. CANN's says in a hint what its build lacks."""
    folder = versions.package_folder("pypto")
    if not folder:
        return f"cannot import pypto: {first_line(error)}. Run: {_INSTALL}"
    problem = f"cannot import pypto ({versions.pypto_version()}, at {folder})"
    if not (folder / "_build_online.py").exists():
        return f"{problem}: {first_line(error)}. Run: {_INSTALL}"
    said = getattr(error, "stderr", None) or str(error)  # cmake's own words, if it failed
    return (
        f"{problem}: {' '.join(said.split())[:_MOST_CHARACTERS].rstrip('.')}. "
        f"This PyPTO builds a part of itself at its first import, and needs {_BUILD_NEEDS}."
    )


def _undo_debug_logging() -> None:
    """The caller imported pypto first. Leave any set-up alone but the very one that pypto makes."""
    match logging.root.level, logging.root.handlers:
        case logging.DEBUG, [handler] if (
            type(handler) is logging.StreamHandler
            and handler.stream is sys.stderr
            and getattr(handler.formatter, "_fmt", None) == logging.BASIC_FORMAT
        ):
            logging.root.removeHandler(handler)
            logging.root.setLevel(logging.WARNING)


def _refuse_the_other_pypto() -> None:
    found = importlib.util.find_spec("pypto")
    for folder in map(Path, (found and found.submodule_search_locations) or ()):
        if any(folder.glob("language*")) and not (folder / "frontend").exists():
            raise ZooError(
                f"{folder} is the other project named pypto (hw-native-sys, with pypto.language), "
                f"and zoo needs CANN's. Remove it, or use another environment, then: {_INSTALL}"
            )


@contextmanager
def _files_diverted() -> Iterator[None]:
    """As it loads, PyPTO writes to ~/.pypto and ~/ascend/log, and aborts if it cannot."""
    with tempfile.TemporaryDirectory() as folder:
        wanted = {"PYPTO_HOME": folder}
        if not os.environ.get("ASCEND_HOME_PATH"):
            wanted["ASCEND_SLOG_PRINT_TO_STDOUT"] = "1"  # which each child sends to its own file
        added = {name: value for name, value in wanted.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
