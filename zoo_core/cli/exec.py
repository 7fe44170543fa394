"""`zoo exec`: run a script that was written for a card, on the stand-in card."""

import os
import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from zoo_core.cli import terminal
from zoo_core.errors import ZooError

# Whatever follows the file or the module belongs to it.
SETTINGS = {"allow_interspersed_args": False}


def execute(
    target: Annotated[str, Argument(metavar="FILE.py", help="The script, or with -m the module.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="Passed on as they are.")
    ] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as `python -m` does.")] = False,
    checks: Annotated[
        bool, Option("--checks", help="Stop at what would go wrong on a real card.")
    ] = False,
) -> None:
    """Run a script or a test suite that was written for a card, with its kernels on emu."""
    sys.path[0] = os.getcwd() if module else str(Path(target).resolve().parent)
    if not module and not Path(target).exists():
        raise ZooError(f"there is no file {target}")
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a real torch-npu would take the name npu
    from zoo_core.ascend import card

    launches = card.install(checks)
    if module and not _is_module(target):  # this imports its packages, which may want the card
        raise ZooError(f"there is no module {target}")
    sys.argv = [target, *(arguments or ())]
    try:
        _run(target, module)
    finally:
        sys.stdout.flush()
        count = f"{launches.count} kernel launch{'' if launches.count == 1 else 'es'}"
        terminal.warn(f"No card was used: zoo ran {count} on its emulator.")


def _is_module(name: str) -> bool:
    parents = [name.rsplit(".", cut)[0] for cut in range(name.count("."), -1, -1)]
    return all(parent and find_spec(parent) for parent in parents)


def _run(target: str, module: bool) -> None:
    """As Python does, an uncaught exception gives a traceback and status 1."""
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            # Kernels are traced from their file, by a child process that is in another folder.
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except Exception as error:
        _report(error)
        raise typer.Exit(1) from None


def _report(error: Exception) -> None:
    """The traceback starts in the script. For zoo's own errors it ends there too."""
    ours = isinstance(error, ZooError) and not os.environ.get("ZOO_DEBUG")
    hidden = (__file__, "<frozen runpy>", *([str(Path(__file__).parents[1])] if ours else []))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    report.print(chain=not ours)
