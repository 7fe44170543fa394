"""PyPTO's compiles for a card, which happen in this process: their folder and their log."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from zoo_ascend.graph.adapter import process
from zoo_ascend.graph.child import flush_c_streams
from zoo_core.errors import ZooError
from zoo_core.host.cache import scratch_dir


@cache
def build_folder() -> Path:
    """The one that TILE_FWK_OUTPUT_DIR names, or else one that is removed when the process ends.

    The ranks that this process starts inherit it.
    """
    if not (folder := os.environ.get("TILE_FWK_OUTPUT_DIR")):
        lifetime = ExitStack()
        atexit.register(lifetime.close)
        folder = str(lifetime.enter_context(scratch_dir()))
    try:
        os.makedirs(folder, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise ZooError(f"cannot use TILE_FWK_OUTPUT_DIR, {folder}: {error.strerror}") from error
    # PyPTO puts this path in shell commands unquoted, so it must hold nothing of the user's.
    alias = os.environ["TILE_FWK_OUTPUT_DIR"] = f"/proc/{os.getpid()}/fd/{descriptor}"
    os.environ.setdefault("PYPTO_HOME", alias)
    return Path(alias)


def compile_log() -> Path:
    return build_folder() / f"compile-{os.getpid()}.log"


@contextmanager
def compiling() -> Iterator[None]:
    """PyPTO and its compilers print to stdout, which is for results. That goes to the log."""
    with compile_log().open("wb") as log, ExitStack() as restore:
        _flush()
        stdout = os.dup(1)
        restore.callback(os.close, stdout)
        restore.callback(os.dup2, stdout, 1)
        restore.callback(_flush)
        os.dup2(log.fileno(), 1)
        process.new_output_folder()
        yield


def _flush() -> None:
    sys.stdout.flush()
    flush_c_streams()
