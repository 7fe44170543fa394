"""`zoo doctor`. It must work where torch or pypto does not."""

import os
import platform
import shlex
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.host.versions import cann_version, package_version, pairing_problems, pypto_version
from zoo_runner.cli import options, terminal

_FIXES = {
    "emu": "install zoo again in a new environment, with torch first",
    "sim": "install g++ 10 or newer, or name a C++20 compiler in CXX",
    "npu": "on a machine with an Ascend card, install CANN, source its set_env.sh, and run "
    "`make card`, which installs the torch and torch-npu that match it",
}
_REPORT = Path("zoo-card-report.json")


def doctor(
    json: options.Json = False,
    card: Annotated[
        bool,
        typer.Option("--card", help="Check each op and whole steps on the card."),
    ] = False,
    device: options.Device = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help=f"Where --card writes. Default: {_REPORT}.")
    ] = None,
) -> None:
    """Show what is installed, and run a small kernel on each platform."""
    if report and not card:
        raise ZooError("--report goes with --card")
    versions = {
        "python": platform.python_version(),
        **{name: package_version(name) for name in ("zoo-core", "torch")},
        "pypto": pypto_version(),
        "transformers": package_version("transformers"),
        "compiler": _compiler(),
        "cann": cann_version(),
        "torch-npu": package_version("torch-npu"),
    }
    pairing = pairing_problems()
    if card:
        for mismatch in pairing:  # first, since it may be why torch will not load
            terminal.warn(mismatch)
        from zoo_runner.cli.self_test import check_card

        raise typer.Exit(check_card(versions, pairing, device or 0, report or _REPORT, json))
    with terminal.showing_progress():
        problems = {name: _problem_on(name, device) for name in _FIXES}
    fixes = {name: problem and _fix(name, problem) for name, problem in problems.items()}
    if json:
        platforms = {
            n: {"works": not p, "problem": p, "fix": fixes[n]} for n, p in problems.items()
        }
        terminal.print_json({"versions": versions, "pairing": pairing, "platforms": platforms})
    else:
        terminal.table(["", ""], ([name, v or "not found"] for name, v in versions.items()))
        terminal.say()
        for mismatch in pairing:
            terminal.say(mismatch, "yellow")
        for name, problem in problems.items():
            if problem:
                terminal.say(f"{name}: does not work: {problem}", "yellow")
                terminal.say(f"  Fix: {fixes[name]}.")
            else:
                terminal.say(f"{name}: works. A small kernel gave the right values.", "green")
    raise typer.Exit(2 if all(problems.values()) else 0)


def _fix(name: str, problem: str) -> str:
    if problem.startswith("cannot import pypto"):  # no platform's own fix would help
        return "install what that message names"
    return _FIXES[name]


def _compiler() -> str | None:
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        command = [*shlex.split(os.environ.get("CXX") or "g++"), "--version"]
        text = subprocess.check_output(command, stderr=subprocess.DEVNULL, timeout=30)
        return text.decode(errors="replace").splitlines()[0]
    return None


def _problem_on(name: str, device: int | None) -> str | None:
    progress.status(f"Running a small kernel on {name}")
    try:
        import torch

        from zoo_ascend.platforms import select_platform
        from zoo_core.ops.norm import rms_norm

        target = select_platform(name, device if name == "npu" else None)
        x, weight = torch.linspace(-1, 2, 96).view(3, 32), torch.linspace(1, 2, 32)[None]
        out = target.blank(x.shape, x.dtype)
        target.launch(rms_norm(32, 1e-6, x.dtype), target.place(x), target.place(weight), out)
        right = torch.allclose(out.cpu(), torch.rms_norm(x, [32], weight[0], 1e-6), atol=1e-4)
    except ZooError as error:
        return str(error)
    except Exception as error:  # a broken installation can raise anything
        return f"{type(error).__name__}: {first_line(error)}"
    return None if right else "a small kernel gave wrong values"
