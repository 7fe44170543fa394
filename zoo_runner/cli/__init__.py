"""The `zoo` command. Heavy modules are imported inside the commands that need them."""

import gc
import os
import signal
import sys
import traceback

from zoo_core.errors import ZooError, first_line
from zoo_runner.cli import terminal
from zoo_runner.cli.commands import app

_COULD_NOT_RUN = 2
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # graphs are many small objects, which all stay alive


def main() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # torch then asks for huge pages: faulting gigabytes in 4 KB at a time outweighs the arithmetic.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    if not os.environ.get("ASCEND_HOME_PATH"):  # or an installed torch-npu breaks `import torch`
        os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    # Unwind, so that children are stopped and scratch folders removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        app(prog_name="zoo")
    except Exception as error:  # Python would exit with 1, which here means a failed validation
        if os.environ.get("ZOO_DEBUG"):
            traceback.print_exc()
        unexpected = f"{type(error).__name__}: {first_line(error)} (ZOO_DEBUG=1 shows where)"
        terminal.error(str(error) if isinstance(error, ZooError) else unexpected)
        sys.exit(_COULD_NOT_RUN)
