"""`--report`: one self-contained page, with the error plotted by layer and by token."""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from zoo_core.cli import render
from zoo_core.errors import ZooError
from zoo_core.validation.report import Check, Report

Points = Sequence[tuple[int, float]]

_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.25rem; overflow-wrap: anywhere } h2 { font-size: 1.05rem; margin-top: 2rem }
.pass { color: #116329 } .fail { color: #b42318 } svg { width: 100% } svg text { font-size: 12px }
td, th { padding: .1rem 1rem .1rem 0; text-align: left; overflow-wrap: anywhere }
pre { background: #f3f4f6; padding: .6rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#555555")
_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 960, 300, 70, 16, 44
_SMALLEST = 1e-5  # of the limit; smaller errors, and zeros, sit on the axis


def check_writable(path: Path) -> None:
    try:
        tempfile.TemporaryFile(dir=path.absolute().parent).close()
    except OSError as error:
        raise ZooError(f"cannot write the report {path}: {error.strerror}") from error
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise ZooError(f"--report needs the name of an .html file, not {path}")


def write_page(report: Report, path: Path) -> None:
    try:
        path.write_text(_page(report), "utf-8", "backslashreplace")
    except OSError as error:
        raise ZooError(f"cannot write the report {path}: {error.strerror}") from error


def _page(report: Report) -> str:
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>zoo: {escape(report.model)}</title><style>{_STYLE}</style>",
        f'<h1 class="{report.verdict}">{escape(render.verdict(report))}</h1>',
        _table(render.facts(report)),
    ]
    failure = report.first_failure
    if report.replay:
        parts += [f"<p>Replay it with:</p><pre>{escape(report.replay)}</pre>"]
    judged = [check for check in report.checks if check.limit and check._row_errors]
    by_layer: dict[str, list[tuple[int, float]]] = defaultdict(list)
    for check in judged:
        if check.layer is not None:
            by_layer[f"{check.stage}: {check.metric}"].append((check.layer, _share(check)))
    if by_layer:
        parts += ["<h2>Worst error in each layer</h2>", _plot(by_layer, "layer", radius=4)]
    if judged:
        shown = failure if failure in judged and failure else max(judged, key=_share)
        place = shown.stage if shown.layer is None else f"layer {shown.layer}, {shown.stage}"
        parts += [f"<h2>Error by token: {escape(place)}, {escape(shown.metric)}</h2>"]
        parts += [_plot(_by_sequence(report, shown), "position", radius=1.8)]
    if failure and failure.kernels:
        parts += ["<h2>Kernels of the first wrong stage</h2>", _table(failure.kernels.items())]
    rows = ([str(cell) for cell in render.check_row(check)] for check in report.checks)
    return "\n".join(
        [*parts, "<h2>Every check</h2>", _table(rows, render.CHECK_HEADINGS), "</html>"]
    )


def _share(check: Check) -> float:
    return check.error / (check.limit or 1)


def _by_sequence(report: Report, check: Check) -> dict[str, Points]:
    series: dict[str, Points] = {}
    errors = iter(check._row_errors)
    for number, length in enumerate(report.inputs.prompt_lengths):
        positions = range(length + report.inputs.decode_steps)
        points = [
            (p, error / (check.limit or 1)) for p, error in zip(positions, errors, strict=False)
        ]
        series[f"sequence {number}"] = points
    return {name: points for name, points in series.items() if points}


def _table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        wrong = ' class="fail"' * ("FAIL" in cells)
        return f"<tr{wrong}>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', headings)}{''.join(line('td', row) for row in rows)}</table>"


def _plot(series: Mapping[str, Points], axis: str, radius: float) -> str:
    """Errors as multiples of their limits, on a log scale. NaN and Inf sit on the top edge."""
    every = [point for points in series.values() for point in points]
    finite = [math.log10(max(y, _SMALLEST)) for _, y in every if math.isfinite(y)]
    low, high = math.floor(min([*finite, -1])), math.ceil(max([*finite, 0]) + 0.3)
    last = max(1, *(x for x, _ in every))

    def across(x: float) -> str:
        return f"{_LEFT + 12 + (_WIDTH - _LEFT - 36) * x / last:.1f}"

    def down(share: float) -> str:
        decade = math.log10(max(share, _SMALLEST)) if math.isfinite(share) else high
        return f"{_TOP + (_HEIGHT - _TOP - _BOTTOM) * (high - decade) / (high - low):.1f}"

    marks = []
    for decade in range(low, high + 1):
        y, colour = down(10.0**decade), "#d0d5dd" if decade else "#b42318"
        label = f"{10.0**decade:g}&times;" if decade else "limit"
        marks.append(f'<path d="M{_LEFT} {y}H{_WIDTH}" stroke="{colour}"/>')
        marks.append(f'<text x="{_LEFT - 6}" y="{y}" dy="4" text-anchor="end">{label}</text>')
    stride = next(m * 10**e for e in range(9) for m in (1, 2, 5) if last / (m * 10**e) <= 12)
    labels = [(x, _HEIGHT - 24, x) for x in range(0, last + 1, stride)]
    for x, y_label, text in [*labels, (last / 2, _HEIGHT - 6, axis)]:
        marks.append(f'<text x="{across(x)}" y="{y_label}" text-anchor="middle">{text}</text>')
    legend = []
    for number, (name, points) in enumerate(series.items()):
        colour = _COLOURS[number % len(_COLOURS)]
        legend.append(f'<nobr><span style="color:{colour}">&#9679;</span> {escape(name)}</nobr>')
        dots = (f'<circle cx="{across(x)}" cy="{down(y)}" r="{radius}"/>' for x, y in points)
        marks.append(f'<g fill="{colour}" opacity=".85">{"".join(dots)}</g>')
    picture = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="error by {axis}">'
    return f"<p>{' &emsp; '.join(legend)}</p>{picture}{''.join(marks)}</svg>"
