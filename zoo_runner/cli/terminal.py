"""Results to stdout, progress to stderr. Text from users and models is never markup."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from zoo_core.host import progress

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NUMBER = re.compile(r"[-+\d.,e%]*( ?(x|s|[kMGT]?B))?|inf")
_INSTALLED = re.compile(r"^/.*/(?:site|dist)-packages/(?=.*\.py:\d+$)")
_PIPED_WIDTH = 200


def printable(text: str, obeyed: str = "\t") -> str:
    """Control characters are shown, not obeyed, so that no name can start a line of its own."""
    shown = _CONTROL.sub(lambda c: c[0] if c[0] in obeyed else ascii(c[0])[1:-1], text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def short_source(text: str) -> str:
    """A file and line of an installed package, from the package's name on."""
    return _INSTALLED.sub("", text)


def _console(*, stderr: bool = False) -> Console:
    stream = sys.stderr if stderr else sys.stdout
    return Console(file=stream, width=None if stream.isatty() else _PIPED_WIDTH)


def say(text: str = "", style: str = "") -> None:
    _console().print(Text(printable(text), style), soft_wrap=True)


def stream(text: str) -> None:
    print(printable(text, obeyed="\t\n"), end="", flush=True)


def warn(text: str) -> None:
    _console(stderr=True).print(Text(printable(text), "yellow"), soft_wrap=True)


def error(text: str) -> None:
    """A message of several lines keeps them, indented."""
    lines = "\n  ".join(printable(line.removeprefix("  ")) for line in text.split("\n"))
    _console(stderr=True).print(Text.assemble(("error: ", "red"), lines), soft_wrap=True)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> None:
    """Columns of numbers are aligned on the right."""
    cells = [
        [c if isinstance(c, Text) else Text(printable(short_source(c))) for c in row]
        for row in rows
    ]
    drawn = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, show_header=any(headings))
    for index, heading in enumerate(headings):
        numeric = all(_NUMBER.fullmatch(row[index].plain) for row in cells)
        drawn.add_column(Text(heading), justify="right" if numeric else "left", overflow="fold")
    for row in cells:
        drawn.add_row(*row)
    _console().print(drawn)


@contextmanager
def showing_progress() -> Iterator[None]:
    """A spinner on a terminal; a line for each step in a log."""
    console = _console(stderr=True)
    spinner = console.status("")

    def show(text: str, lasting: bool) -> None:
        line = Text(printable(text), "dim")
        if lasting or not console.is_terminal:
            spinner.stop()
            console.print(line, soft_wrap=True)
        else:
            spinner.update(line)
            spinner.start()

    try:
        with progress.listening(show):
            yield
    finally:
        spinner.stop()
