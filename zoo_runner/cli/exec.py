"""`zoo exec`: run a script that was written for a card, on the stand-in card."""

import os
import runpy
import signal
import sys
import traceback
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from zoo_core.errors import PACKAGE_FOLDERS, ZooError
from zoo_runner.cli import options, terminal

if TYPE_CHECKING:
    from zoo_runner.profiling.script_report import ScriptError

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
        bool, Option("--profile", help="End with each kernel's simulated time, by source line.")
    ] = False,
    report_to: Annotated[
        Path | None,
        Option(
            "--report", metavar="FILE.json", help="Write all findings and times, for a program."
        ),
    ] = None,
    trace: options.Trace = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw each kernel's tasks: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Run a script or a test suite that was written for a card, with its kernels on emu."""
    if report_to and report_to.suffix == ".py":  # as when the report's own name was left out
        raise ZooError(f"--report would overwrite {report_to}: give a file such as report.json")
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # a real torch-npu would take the name npu
    from zoo_ascend import stand_in
    from zoo_ascend.graph.adapter import spellings
    from zoo_runner.cli import exec_summary
    from zoo_runner.profiling.script_report import ScriptReport
    from zoo_runner.profiling.scripts import ScriptLaunches

    profile = bool(profile or trace or plot)
    report, process = ScriptReport(checks, profile), os.getpid()
    # The script may change its folder.
    report_to, trace, plot = (path and path.absolute() for path in (report_to, trace, plot))
    exec_summary.check_destinations(trace, plot)
    if report_to:
        report.write(report_to)  # so that a script which is killed leaves no earlier report
    launches = stand_in.install(checks)
    seen = ScriptLaunches(launches, timed=profile)
    status, error = _run(target, module, arguments or [])
    if os.getpid() == process:  # and not a child that the script forked
        report = replace(
            report, status=status, error=error, spellings=spellings.USED, kernels=seen.kernels
        )
        if report_to:
            report.write(report_to)
        exec_summary.show(report, launches)
        exec_summary.draw(report, target, trace, plot)
    sys.exit(status)


def _run(target: str, module: bool, arguments: list[str]) -> "tuple[int, ScriptError | None]":
    """The exit status. As in Python, an uncaught exception gives a traceback and 1."""
    from zoo_runner.profiling.script_report import ScriptError

    sys.path[0] = os.getcwd() if module else str(Path(target).resolve().parent)
    sys.argv = [target, *arguments]
    try:
        if not (_is_module(target) if module else Path(target).exists()):
            terminal.error(problem := f"there is no {'module' if module else 'file'} {target}")
            return 2, ScriptError(ZooError.__name__, problem, None, "")
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            # Kernels are traced from their file, by a child process that is in another folder.
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as ended:
        if isinstance(ended.code, int | None):
            return int(ended.code or 0) % 256, None
        print(ended.code, file=sys.stderr)
        return 1, ScriptError(SystemExit.__name__, str(ended.code), None, "")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT, ScriptError(KeyboardInterrupt.__name__, "", None, "")
    except Exception as error:
        return 1, _print_traceback(error)
    finally:
        sys.stdout.flush()
    return 0, None


def _is_module(name: str) -> bool:
    """This imports its packages, which may want the card."""
    parents = [name.rsplit(".", cut)[0] for cut in range(name.count("."), -1, -1)]
    return all(parent and find_spec(parent) for parent in parents)


def _print_traceback(error: Exception) -> "ScriptError":
    """It starts in the script. For zoo's own errors it ends there too."""
    from zoo_ascend.graph import slips
    from zoo_runner.profiling.script_report import ScriptError

    ours = isinstance(error, ZooError) and not os.environ.get("ZOO_DEBUG")
    hidden = (__file__, "<frozen runpy>", *(PACKAGE_FOLDERS if ours else ()))
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(hidden)]
    report.print(chain=not ours)
    finding, remedy = slips.explain(error, outer=error.__cause__ or error.__context__), ""
    if isinstance(error, ZooError):
        finding = next(iter(error.findings), finding)
        remedy = finding.remedy if error.findings else ""
    elif slips.is_about_pypto(error) and (remedy := finding.remedy):
        terminal.warn(f"{finding.problem}. {remedy}" if finding.kind == "release" else remedy)
    source = (
        f"{error.filename}:{error.lineno}" if isinstance(error, SyntaxError) else finding.source
    )
    return ScriptError(type(error).__name__, str(error), source or None, remedy)
