"""Import pypto without its side effects on the process."""

import importlib
import logging
import os
import sys

from zoo_core.cache import cache_dir
from zoo_core.errors import ZooError, first_line


def import_pypto() -> None:
    if "pypto" in sys.modules:
        return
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
        raise ZooError(
            f"cannot import pypto: {first_line(error)}. zoo needs pypto 0.2.0 from PyPI."
        ) from error
    finally:
        logging.root.removeHandler(placeholder)
        for name in added:
            del os.environ[name]
