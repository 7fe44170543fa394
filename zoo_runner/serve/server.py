"""The server's life: take the port, size the cache, warm up, serve, drain."""

import gc
import signal
import socket
from collections.abc import Sequence

import uvicorn

from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.plugin.step import PAGE_SIZE, pages_for
from zoo_runner.chat.strict import Json
from zoo_runner.engine.engine import Engine
from zoo_runner.engine.sampling import Sampling
from zoo_runner.engine.warm_up import WarmUp
from zoo_runner.serve.app import Routes
from zoo_runner.serve.connection import Connection
from zoo_runner.serve.worker import Worker

_DRAIN_SECONDS = 600
_WARM_UP_TOKENS = 20
_WARM_UP_STEPS = 5


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is known at once."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise ZooError(f"cannot listen on {host!r}, port {port}: {first_line(error)}") from error
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    def __init__(
        self,
        engine: Engine,
        names: Sequence[str],
        *,
        api_key: str | None,
        cache_tokens: int | None,
        most_requests: int,
        defaults: Json | None = None,
    ) -> None:
        engine.reserve(cache_tokens and pages_for(cache_tokens), most_requests)
        pages, slots, _ = engine.cache_size
        # Any one request then fits, so none can wait for ever.
        engine.context_limit = min(engine.context_limit, pages * PAGE_SIZE)
        _try_a_request(engine)
        self._warm_up = WarmUp(engine.executor, engine.context_limit, min(slots, most_requests))
        self.worker = Worker(engine, most_requests, self.drain)
        config = uvicorn.Config(
            Routes(self.worker, names, api_key, defaults or {}).app(),
            http=Connection,
            log_level="warning",
            ws="none",
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        self._http = uvicorn.Server(config)

    def compile_every_variant(self) -> None:
        """Before it listens, so that no request stalls the others for a compile."""
        self._warm_up.run()
        gc.freeze()  # or a large request's collections would walk all of torch, with the GIL held

    def drain(self) -> None:
        """Take no more requests, and stop when those in hand have ended."""
        self._http.should_exit = True

    def drain_on_signals(self) -> None:
        """uvicorn has its own handlers while it runs, and calls these afterwards."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: self.drain())

    def run(self, listener: socket.socket) -> None:
        self.worker.start()
        try:
            self._http.run([listener])
        finally:
            self.worker.stop()
        if self.worker.fatal:
            raise self.worker.fatal


def _try_a_request(engine: Engine) -> None:
    """It shows whether the whole model runs, and whether its decode step can be recorded."""
    progress.status("Warming up")
    prompt = [0] * min(_WARM_UP_TOKENS, engine.context_limit - 1)
    request = engine.request(prompt, Sampling(max_tokens=_WARM_UP_STEPS, ignore_eos=True))
    engine.scheduler.add(request)
    while engine.scheduler.busy:
        engine.step()
    if request.error:
        raise request.error
    graph_runner = engine.executor.graph_runner
    if graph_runner.obstacle and not graph_runner.captured:
        progress.notice(
            f"Decode steps are not replayed, because the model's runner {graph_runner.obstacle}"
        )
