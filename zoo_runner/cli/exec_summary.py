"""What `zoo exec` prints once its script has ended."""

from zoo_ascend.graph.adapter import history
from zoo_ascend.stand_in import STREAM, Launches
from zoo_runner.cli import terminal
from zoo_runner.profiling.script_report import ScriptReport
from zoo_runner.profiling.scripts import ScriptKernel


def show(report: ScriptReport, launches: Launches) -> None:
    if timed := [kernel for kernel in report.kernels if kernel.timed]:
        _show_times(timed)
    for kernel in report.kernels:
        for race in () if report.checks else kernel.races:
            terminal.say(f"This time does not count, since the kernel races: {race}", "red")
        for why in dict.fromkeys(finding.problem for finding in kernel.unexamined):
            terminal.warn(f"Races were not checked in kernel {kernel.name}, nor its time: {why}")
    if report.spellings:
        terminal.warn(_needed_release(report.spellings))
    if launches.as_a_card:
        terminal.warn(
            f"On the stand-in: compiles {launches.compiles}, uploads {STREAM.uploads}, "
            f"host synchronisations {STREAM.synchronisations}."
        )
    count = f"{launches.count} kernel launch{'' if launches.count == 1 else 'es'}"
    terminal.warn(f"No card was used: zoo ran {count} on its emulator.")


def _show_times(kernels: list[ScriptKernel]) -> None:
    rows = []
    for kernel in kernels:
        launches, total = sum(count for _, count in kernel.timed), kernel.total_microseconds
        times = f"{total / launches:,.1f}", f"{total:,.1f}"
        rows.append([kernel.name, kernel.source, str(launches), *times, kernel.timed[0][0].bound])
    terminal.say("Simulated time on an Ascend 910B, not measured:")
    terminal.table(["kernel", "source", "launches", "mean µs", "total µs", "bound"], rows)


def _needed_release(spellings: dict[str, str]) -> str:
    cann, listed = max(spellings.values()), "; ".join(spellings)
    if history.OLD_JIT in spellings.values() and cann != history.OLD_JIT:
        return f"No one release of PyPTO could run this script on a card. It uses {listed}."
    later = "" if cann == history.OLD_JIT else " or later"
    return f"On a card, this script needs {history.named(cann)}{later}. It uses {listed}."
