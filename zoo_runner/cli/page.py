"""`--report`: one self-contained page, with the error plotted by layer and by token."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from zoo_core.errors import ZooError
from zoo_core.host.outputs import OutputFile
from zoo_runner.cli import verdict
from zoo_runner.cli.terminal import short_source
from zoo_runner.validation.report import Check, Report

Points = Sequence[tuple[int, float]]

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin-top: 2rem }
.pass { color: #116329 } .fail { color: #b42318 } svg { width: 100%; height: auto }
td, th { padding: .1rem 1rem .1rem 0; text-align: left }
table { display: block; overflow-x: auto }
pre { background: #f3f4f6; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""
_METADATA = ("Creator", "Date", "Format", "Type")  # or the picture names other sites
_SMALLEST = 1e-5  # of the limit; smaller errors, and zeros, sit on the axis


def check_writable(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ZooError(f"--report needs the name of an .html file, not {path}")
    _file(path).check()


def write_page(report: Report, path: Path) -> None:
    _file(path).write(_page(report).encode("utf-8", "backslashreplace"))


def _file(path: Path) -> OutputFile:
    return OutputFile(path, "--report", rb"(?s)\A<!doctype html>.{,200}<title>zoo: ")


def _page(report: Report) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>zoo: {escape(report.model)}</title><style>{_STYLE}</style>",
        f'<h1 class="{report.verdict}">{escape(verdict.verdict(report))}</h1>',
        *(f"<p>{escape(warning)}</p>" for warning in report.warnings),
        _table(verdict.facts(report)),
    ]
    failure = report.first_failure
    if report.wrong_op:
        parts += [f"<p>{escape(verdict.wrong_op(report.wrong_op))}</p>"]
    if report.replay:
        parts += [f"<p>Replay it with:</p><pre>{escape(report.replay)}</pre>"]
    judged = [check for check in report.checks if check.limit and check._row_errors]
    by_layer: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for check in judged:
        if check.layer is not None:
            by_layer[f"{_stage(check)}: {check.metric}"].append((check.layer, _share(check)))
    if by_layer:
        parts += ["<h2>Worst error in each layer</h2>", _plot(by_layer, "layer", size=36)]
    if judged:
        shown = failure if failure in judged and failure else max(judged, key=_share)
        place = _stage(shown) if shown.layer is None else f"layer {shown.layer}, {_stage(shown)}"
        parts += [f"<h2>Error by token: {escape(place)}, {escape(shown.metric)}</h2>"]
        parts += [_plot(_by_sequence(shown), "position", size=8)]
    if failure and failure.kernels:
        parts += ["<h2>Kernels of the first wrong stage</h2>", _table(failure.kernels.items())]
    if coverage := report.coverage:
        parts += [f"<h2>{verdict.coverage_summary(coverage)}</h2>"]
        if coverage.uncovered:
            missed = map(verdict.uncovered_row, coverage.uncovered)
            parts += [_table(missed, verdict.UNCOVERED_HEADINGS)]
    rows = ([str(cell) for cell in verdict.check_row(check)] for check in report.checks)
    parts += ["<h2>Every check</h2>", _table(rows, verdict.CHECK_HEADINGS), "</html>"]
    return "\n".join(parts)


def _stage(check: Check) -> str:
    return f"{check.stage} of the {check.twin} twin" if check.twin else check.stage


def _share(check: Check) -> float:
    return check.error / (check.limit or 1)


def _by_sequence(check: Check) -> dict[str, Points]:
    """The longest sequences have a colour each, as has the one that the check names."""
    named = {*sorted(range(len(check._lengths)), key=lambda n: -check._lengths[n])[:4]}
    series: dict[str, list[tuple[int, float]]] = defaultdict(list)
    errors = iter(check._row_errors)
    for number, length in enumerate(check._lengths):
        name = f"sequence {number}" if number in {*named, check.sequence} else "the others"
        for position, error in zip(range(length), errors, strict=False):
            series[name].append((position, error / (check.limit or 1)))
    return dict(series)


def _table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        wrong = ' class="fail"' if "FAIL" in cells else ""
        shown = (f"<{tag}>{escape(short_source(cell))}</{tag}>" for cell in cells)
        return f"<tr{wrong}>{''.join(shown)}</tr>"

    return f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"


def _plot(series: Mapping[str, Points], axis: str, size: float) -> str:
    """Errors as multiples of their limits, on a log scale. NaN and Inf sit above all the rest."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes = figure.add_subplot(xlabel=axis, ylabel="error over its limit", yscale="log")
    top = 3 * max(1, *(y for points in series.values() for _, y in points if math.isfinite(y)), 1)
    for name, points in series.items():
        heights = [max(y, _SMALLEST) if math.isfinite(y) else top for _, y in points]
        axes.scatter([x for x, _ in points], heights, size, label=name.replace("$", r"\$"))
    axes.axhline(1, color="#b42318", linewidth=1)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside right upper", frameon=False, fontsize="small")
    figure.savefig(picture := io.StringIO(), format="svg", metadata=dict.fromkeys(_METADATA))
    svg = picture.getvalue()
    return svg[svg.index("<svg") :]
