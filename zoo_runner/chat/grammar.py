"""Hold answers to a grammar. Each request's runs in a process of its own: see grammar_server.py."""

import os
import re
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from zoo_core.errors import ZooError
from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.answer import AnswerForm
from zoo_runner.chat.lark import GrammarSource, grammar_source
from zoo_runner.checkpoint.tokenizer import Tokenizer

CPU_SECONDS = 3.0
"""To compile a grammar, and again for each token's mask."""
_MEMORY_BYTES = 2**30


class GrammarProcess:
    """One request's grammar, which all of its choices share. Closing it ends the process."""

    def __init__(self, connection: Connection, source: GrammarSource) -> None:
        self._connection, self._constraint = connection, source.constraint
        self.fileno, self.close = connection.fileno, connection.close
        self.masks: dict[int, bytes | None] = {}
        """Of each choice that is not waiting for one. None means that its answer is complete."""
        self.unsent: dict[int, int] = {}
        """The choices' latest tokens."""
        self._first_mask: bytes | None = None
        self._choices, self._reply_is_due = 0, False
        self._error: ArgumentError | None = None
        _, kind, text = source.constraint
        self._send(((source.lark, kind, text), CPU_SECONDS, _MEMORY_BYTES))

    def new_choice(self) -> "Grammar":
        """The first call waits until the grammar is compiled, when `fileno` becomes readable."""
        if not self._choices:
            self._first_mask = self._receive()
        self._choices += 1
        self.masks[self._choices] = self._first_mask
        return Grammar(self, self._choices)

    def exchange(self, timeout: float) -> None:
        """Send the new tokens, and take the masks that come within `timeout` seconds.

        Only one message is on its way at a time, so neither side can block the other.
        """
        if self._error:
            raise self._error
        if self.unsent and not self._reply_is_due:
            self._send(self.unsent)
            self.unsent = {}
        if self._reply_is_due and self._connection.poll(timeout):
            self.masks |= self._receive()

    def _send(self, message: object) -> None:
        self._reply_is_due = True
        with suppress(ConnectionError):  # the process has ended, which `_receive` will report
            self._connection.send(message)

    def _receive(self) -> Any:
        self._reply_is_due = False
        try:
            reply = self._connection.recv()
        except (EOFError, OSError):
            limits = f"{CPU_SECONDS:g} s of CPU time or {_MEMORY_BYTES // 2**30} GiB"
            reply = f"it is nested too deeply, or needs more than {limits}"
        if not isinstance(reply, str):
            return reply
        # llguidance's first line, without the place in a grammar that the user never wrote.
        reason = re.sub(r"^at \d+\(\d+\): ", "", reply.strip().partition("\n")[0])
        field, kind, _ = self._constraint
        what = "schema" if kind == "json" else kind
        self._error = ArgumentError(f"{field}: the {what} cannot be used: {reason}", field)
        raise self._error


class Grammar:
    """One choice's place in its grammar. After `advance`, it is `ready` once its mask comes."""

    def __init__(self, process: GrammarProcess, choice: int) -> None:
        self._process, self._choice = process, choice

    @property
    def ready(self) -> bool:
        return self._choice in self._process.masks

    @property
    def finished(self) -> bool:
        return self.ready and self._process.masks[self._choice] is None

    def allowed(self, candidates: int) -> np.ndarray:
        """[candidates], bool: the tokens that may come next."""
        bits = np.frombuffer(self._process.masks[self._choice] or b"\0", np.uint8)
        allowed = np.unpackbits(bits, count=candidates, bitorder="little").view(bool)
        if not allowed.any():
            raise ArgumentError("the answer's grammar allows no token of this model's")
        return allowed

    def advance(self, token: int) -> None:
        del self._process.masks[self._choice]
        self._process.unsent[self._choice] = token

    def wait(self, timeout: float) -> None:
        if not self.ready:
            self._process.exchange(max(timeout, 0))


class GrammarCompiler:
    """Any thread may use it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        controls: Sequence[str],
        end_tokens: Collection[int],
        candidates: int,
    ) -> None:
        self._backend = tokenizer.backend
        self._controls = {text: tokenizer.backend.token_to_id(text) for text in controls}
        self._ends = [token for token in sorted(end_tokens) if token < candidates]
        self._server: socket.socket | None = None
        self._lock = threading.Lock()

    def source(self, form: AnswerForm) -> GrammarSource | None:
        return grammar_source(form, self._controls)

    def compile(self, source: GrammarSource) -> GrammarProcess:
        """It returns at once, but for the first time, when the vocabulary is read."""
        ours, theirs = socket.socketpair()
        with ours, theirs, self._lock:
            if not (self._server and _fork(self._server, theirs)):
                self._server = self._start_server()
                _fork(self._server, theirs)
            connection = Connection(ours.detach())
        return GrammarProcess(connection, source)

    def _start_server(self) -> socket.socket:
        if not find_spec("llguidance"):  # it has no wheel for the older systems of many cards
            raise ArgumentError(
                "response_format and a forced tool call need llguidance, from the extra "
                "zoo-core[grammar]: in zoo's checkout, run pip install '.[grammar]'"
            )
        ours, theirs = socket.socketpair()
        with theirs:
            server = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("grammar_server.py"))],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # it must outlive a Ctrl-C, while requests drain
            )
        stop = weakref.finalize(self, _stop, server, ours)
        try:
            with Connection(os.dup(ours.fileno())) as setup:
                setup.send((self._backend.to_str(), list(self._controls), self._ends))
                problem = setup.recv()
        except (EOFError, ConnectionError):
            problem = f"its process ended with status {server.wait()}"
        if problem:
            stop()
            raise ZooError(f"llguidance cannot hold this tokenizer to a schema: {problem}")
        return ours


def _fork(server: socket.socket, connection: socket.socket) -> bool:
    """Ask for a process at the far end of the connection. False if the server has died."""
    try:
        return bool(socket.send_fds(server, [b"\0"], [connection.fileno()]))
    except ConnectionError:
        return False


def _stop(server: "subprocess.Popen[bytes]", control: socket.socket) -> None:
    control.close()
    server.kill()
    server.wait()
