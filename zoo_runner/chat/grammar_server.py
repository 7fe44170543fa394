"""The script that runs llguidance, apart from zoo's own process.

A schema can make llguidance overflow its stack, or run for minutes. So this script reads the
vocabulary once, and forks a process for each request, under limits on CPU time and memory. That
process compiles the grammar, and then computes each token's mask. It imports nothing of zoo's, so
that it is small and quick to fork.
"""

import json
import os
import resource
import select
import signal
import socket
import sys
import threading
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import llguidance
import tokenizers

_NO_END = "<|no end token|>"


class _Vocabulary:
    """What `llguidance.TokenizerWrapper` takes. It tokenizes a control token's text as letters."""

    bos_token_id = None

    def __init__(self, backend: tokenizers.Tokenizer, ends: list[int]) -> None:
        read = llguidance.LLTokenizer(backend.to_str(), eos_token=ends)
        self.eos_token_id = ends[0]
        self.tokens = [read.decode_bytes([token]) for token in range(read.vocab_size)]
        self.special_token_ids = [*filter(read.is_special_token, range(read.vocab_size))]
        self._read, self._special = read, set(self.special_token_ids)

    def __call__(self, text: bytes) -> list[int]:
        tokens = self._read.tokenize_bytes(text)
        if self._special.isdisjoint(tokens):
            return tokens
        return [
            letter
            for token in tokens
            for letter in (self._spelt(token) if token in self._special else [token])
        ]

    def _spelt(self, token: int) -> list[int]:
        return self._read.greedy_tokenize(self.tokens[token].decode())


def _tokenizer(saved: str, controls: list[str], ends: list[int]) -> llguidance.LLTokenizer:
    backend = tokenizers.Tokenizer.from_str(saved)
    backend.add_special_tokens(controls)  # a grammar's free text holds none of these
    if not ends:  # llguidance needs one. This one lies past the candidates, so is never chosen.
        backend.add_special_tokens([_NO_END])
        ends = backend.encode(_NO_END, add_special_tokens=False).ids[-1:]
    wrapper = llguidance.TokenizerWrapper(_Vocabulary(backend, ends))
    return llguidance.LLTokenizer(wrapper, eos_token=ends)


def _compiled(
    tokenizer: llguidance.LLTokenizer, lark: str, kind: str, text: str
) -> llguidance.LLMatcher:
    """`lark` may refer to the content's own grammar, which is of this kind, as `@content`."""
    grammars: list[dict[str, Any]] = [{"lark_grammar": lark}]
    if kind == "regex":
        kind, text = "grammar", f"start: /{llguidance.regex_to_lark(text, use_ascii='dw')}/"
    if kind == "grammar":
        grammars.append(
            {"name": "content", "lark_grammar": llguidance.grammar_from("grammar", text)}
        )
    # Ten times llguidance's own, which are too low for a few hundred optional properties.
    limits = llguidance.LLParserLimits(
        max_items_in_row=20_000, step_max_items=500_000, verbose_errors=False
    )
    definition = json.dumps({"grammars": grammars})
    return llguidance.LLMatcher(tokenizer, definition, log_level=0, limits=limits)


def _mask(matcher: llguidance.LLMatcher) -> bytes | None:
    """One bit for each token that may come next, or None if the answer is complete."""
    mask = None if matcher.is_stopped() else matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    return mask


def _serve_a_request(connection: Connection, tokenizer: llguidance.LLTokenizer) -> None:
    """Replies with the first mask, and then to each {choice: token} with {choice: mask}."""
    source, seconds, memory = connection.recv()
    threading.Thread(target=_exit_on_hang_up, args=[connection], daemon=True).start()
    os.nice(10)  # the engine comes first
    held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for kind, limit in ((resource.RLIMIT_AS, held + memory), (resource.RLIMIT_CORE, 0)):
        soft, hard = resource.getrlimit(kind)
        resource.setrlimit(kind, (limit if soft < 0 else min(limit, soft), hard))
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process
        start = _compiled(tokenizer, *source)
        connection.send(_mask(start))
        matchers: defaultdict[int, llguidance.LLMatcher] = defaultdict(start.deep_copy)
        while True:
            masks = {}
            for choice, token in connection.recv().items():
                signal.setitimer(signal.ITIMER_PROF, seconds)
                matchers[choice].consume_token(token)
                masks[choice] = _mask(matchers[choice])
                if masks[choice] is None:
                    del matchers[choice]
            connection.send(masks)
    except ValueError as error:
        connection.send(str(error))


def _exit_on_hang_up(connection: Connection) -> None:
    """llguidance lets other threads run while it works, so this cancels it."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(0)


def _main(control: socket.socket) -> None:
    setup = Connection(os.dup(control.fileno()))
    with setup:
        try:
            tokenizer = _tokenizer(*setup.recv())
        except ValueError as error:
            return setup.send(str(error))
        setup.send(None)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # no child has to be waited for
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with Connection(descriptors[0]) as connection:
            if not os.fork():
                try:
                    control.close()
                    _serve_a_request(connection, tokenizer)
                finally:
                    os._exit(0)
    return None


if __name__ == "__main__":
    _main(socket.socket(fileno=sys.stdin.fileno()))
