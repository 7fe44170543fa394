"""Import pypto without its side effects on the process."""

import importlib.util
import logging
import os
import sys
from pathlib import Path

from zoo_core.errors import ZooError, first_line
from zoo_core.host.cache import cache_dir

_INSTALL = "pip install pypto==0.2.0"


def _refuse_the_other_pypto() -> None:
    found = importlib.util.find_spec("pypto")
    for folder in map(Path, (found and found.submodule_search_locations) or ()):
        if any(folder.glob("language*")) and not (folder / "frontend").exists():
            raise ZooError(
                f"{folder} is the other project named pypto (hw-native-sys, with pypto.language), "
                f"and zoo needs CANN's. Remove it, or use another environment, then: {_INSTALL}"
            )


def import_pypto() -> None:
    if "pypto" in sys.modules:
        return
    _refuse_the_other_pypto()
    # pypto calls logging.basicConfig(DEBUG), which does nothing while the root has a handler.
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    # It reads these once, on import; without them it writes ~/.pypto and ~/ascend/log.
    wanted = {"PYPTO_HOME": str(cache_dir("pypto"))}
    if not os.environ.get("ASCEND_HOME_PATH"):
        wanted["ASCEND_SLOG_PRINT_TO_STDOUT"] = "1"  # which each child sends to its own file
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        importlib.import_module("pypto")
    except (ImportError, OSError) as error:
        raise ZooError(f"cannot import pypto: {first_line(error)}. Run: {_INSTALL}") from error
    finally:
        logging.root.removeHandler(placeholder)
        for name in added:
            del os.environ[name]
