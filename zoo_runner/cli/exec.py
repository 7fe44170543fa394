"""`zoo exec`: run a script that was written for a card, on the stand-in card."""

import os
import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from zoo_core.errors import PACKAGE_FOLDERS, ZooError
from zoo_runner.cli import terminal

if TYPE_CHECKING:
    from zoo_runner.profiling.scripts import ScriptKernel

# Whatever follows the file or the module belongs to it.
SETTINGS = {"allow_interspersed_args": False}


def execute(
    target: Annotated[str, Argument(metavar="FILE.py", help="The script, or with -m the module.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[ARGS]...", help="Passed on as they are.")
    ] = None,
    module: Annotated[bool, Option("-m", help="Run a module, as `python -m` does.")] = False,
    checks: Annotated[
        bool, Option("--checks", help="Stop at a race, or whatever else would fail on a card.")
    ] = False,
    profile: Annotated[
        bool, Option("--profile", help="End with each kernel's simulated time on a 910B.")
    ] = False,
) -> None:
    """Run a script or a test suite that was written for a card, with its kernels on emu."""
    sys.path[0] = os.getcwd() if module else str(Path(target).resolve().parent)
    if not module and not Path(target).exists():
        raise ZooError(f"there is no file {target}")
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a real torch-npu would take the name npu
    from zoo_ascend import stand_in
    from zoo_runner.profiling.scripts import ScriptLaunches

    launches, seen = stand_in.install(checks), ScriptLaunches(refuses_races=checks, timed=profile)
    if checks or profile:
        launches.watcher = seen.launching
    if module and not _is_module(target):  # this imports its packages, which may want the card
        raise ZooError(f"there is no module {target}")
    sys.argv = [target, *(arguments or ())]
    try:
        status = _run(target, module)
        _show(seen.kernels, marks_races=not checks)
    finally:
        sys.stdout.flush()
        if launches.as_a_card:
            terminal.warn(
                f"On the stand-in: compiles {launches.compiles}, "
                f"uploads {stand_in.STREAM.uploads}, "
                f"host synchronisations {stand_in.STREAM.synchronisations}."
            )
        count = f"{launches.count} kernel launch{'' if launches.count == 1 else 'es'}"
        terminal.warn(f"No card was used: zoo ran {count} on its emulator.")
    sys.exit(status)


def _is_module(name: str) -> bool:
    parents = [name.rsplit(".", cut)[0] for cut in range(name.count("."), -1, -1)]
    return all(parent and find_spec(parent) for parent in parents)


def _run(target: str, module: bool) -> int | str | None:
    """The script's exit status. As in Python, an uncaught exception gives a traceback and 1."""
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            # Kernels are traced from their file, by a child process that is in another folder.
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as ended:
        return ended.code
    except Exception as error:
        _report(error)
        return 1
    return 0


def _report(error: Exception) -> None:
    """The traceback starts in the script. For zoo's own errors it ends there too."""
    ours = isinstance(error, ZooError) and not os.environ.get("ZOO_DEBUG")
    hidden = (__file__, "<frozen runpy>", *(PACKAGE_FOLDERS if ours else ()))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    report.print(chain=not ours)


def _show(kernels: "list[ScriptKernel]", *, marks_races: bool) -> None:
    rows = [
        [
            *(kernel.name, kernel.source, str(len(kernel.profiles))),
            f"{kernel.microseconds / len(kernel.profiles):,.1f}",
            *(f"{kernel.microseconds:,.1f}", kernel.longest.bound),
        ]
        for kernel in kernels
        if kernel.profiles
    ]
    if rows:
        terminal.say("Simulated time on an Ascend 910B, not measured:")
        terminal.table(["kernel", "source", "launches", "mean µs", "total µs", "bound"], rows)
    for kernel in kernels:
        races = (str(race) for check in kernel.checks for race in check.races)
        for race in dict.fromkeys(races) if marks_races else ():
            terminal.say(f"This time does not count, since the kernel races: {race}", "red")
        for error in dict.fromkeys(kernel.errors):
            terminal.warn(f"Races were not checked in kernel {kernel.name}, nor its time: {error}")
