"""Progress of long work. Silent unless a front end listens."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Listener = Callable[[str, bool], None]

_listener: ContextVar[Listener | None] = ContextVar("zoo_progress", default=None)


def status(text: str) -> None:
    """Say what is being done now; the next status replaces it."""
    if listener := _listener.get():
        listener(text, False)


def notice(text: str) -> None:
    """Say something that stays on the screen."""
    if listener := _listener.get():
        listener(text, True)


def warn(text: str) -> None:
    """A notice that must not be lost: with no listener, it is a Python warning."""
    if _listener.get():
        notice(text)
    else:
        warnings.warn(text, stacklevel=2)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)
