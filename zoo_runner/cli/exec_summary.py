"""What `zoo exec` prints once its script has ended."""

from itertools import islice
from pathlib import Path

from zoo_ascend.graph.adapter import history
from zoo_ascend.stand_in import STREAM, Launches
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND
from zoo_runner.cli import terminal
from zoo_runner.cli.profile_tables import show_where_the_time_goes
from zoo_runner.profiling.outputs import prepare_folder
from zoo_runner.profiling.script_report import ScriptReport
from zoo_runner.profiling.scripts import ScriptKernel
from zoo_runner.profiling.traces import write_traces

_MOST_IN_DETAIL = 3
_MOST_PLOTTED = 8


def check_destinations(trace: Path | None, plot: Path | None) -> None:
    if plot:
        from zoo_runner.profiling import plots  # matplotlib is slow to import

        plots.check_destination(plot)
    if trace:
        prepare_folder(trace)


def draw(report: ScriptReport, title: str, trace: Path | None, plot: Path | None) -> None:
    """The plot has the kernels that take longest, each at the shapes that take longest."""
    timed = [kernel for kernel in report.kernels if kernel.timed]
    if trace:
        write_traces((profile for kernel in timed for profile, _ in kernel.timed), trace)
    if plot and not timed:
        terminal.warn(f"No kernel was timed, so {plot} was not written.")
    elif plot:
        from zoo_runner.profiling.plots import plot_launches

        panels = {f"{k.name} ({Path(k.source).name})": [k.timed[0][0]] for k in timed}
        plot_launches(title, dict(islice(panels.items(), _MOST_PLOTTED)), plot)


def show(report: ScriptReport, launches: Launches) -> None:
    if timed := [kernel for kernel in report.kernels if kernel.timed]:
        for kernel in timed[:_MOST_IN_DETAIL]:
            show_where_the_time_goes(kernel.timed[0][0])
        for warning in dict.fromkeys(w for k in timed for p, _ in k.timed for w in p.warnings):
            terminal.say(f"Warning: {warning}", "yellow")
        terminal.say()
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
        floor = sum(p.floor_cycles * count for p, count in kernel.timed) / CYCLES_PER_MICROSECOND
        times = (f"{time:,.1f}" for time in (total / launches, floor / launches, total))
        rows.append([kernel.name, kernel.source, str(launches), *times, kernel.timed[0][0].bound])
    terminal.say("Simulated time on an Ascend 910B, not measured:")
    headings = ["kernel", "source", "launches", "mean µs", "floor µs", "total µs", "bound"]
    terminal.table(headings, rows)


def _needed_release(spellings: dict[str, str]) -> str:
    cann, listed = max(spellings.values()), "; ".join(spellings)
    if history.OLD_JIT in spellings.values() and cann != history.OLD_JIT:
        return f"No one release of PyPTO could run this script on a card. It uses {listed}."
    later = "" if cann == history.OLD_JIT else " or later"
    return f"On a card, this script needs {history.named(cann)}{later}. It uses {listed}."
