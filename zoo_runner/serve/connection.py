"""A connection that does not wait for ever on its client. uvicorn has no such timeouts."""

import asyncio
import json

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from zoo_runner.serve.errors import ApiError

READ_SECONDS = 20.0
"""For a whole request to arrive, from its first byte or from the connection's start."""
WRITE_SECONDS = 10.0
"""For a client whose socket is full to take what waits for it."""


class Connection(H11Protocol):
    _reading: asyncio.TimerHandle | None = None
    _writing: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # or a last few bytes could wait with no timer
        self._time_the_request()

    def handle_events(self) -> None:
        super().handle_events()
        self._time_the_request()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writing = self.loop.call_later(WRITE_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._writing:
            self._writing.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._reading, self._writing)):
            timer.cancel()

    def _time_the_request(self) -> None:
        if self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            self._reading = self._reading or self.loop.call_later(READ_SECONDS, self._give_up)
        elif self._reading:
            self._reading.cancel()
            self._reading = None

    def _give_up(self) -> None:
        if self.conn.our_state is h11.SEND_RESPONSE:  # the headers came, but not all of the body
            error = ApiError(408, f"the request did not arrive within {READ_SECONDS:g} s")
            body = json.dumps(error.body).encode()
            self.transport.write(
                b"HTTP/1.1 408 Request Timeout\r\ncontent-type: application/json\r\n"
                b"connection: close\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)
            )
        self.transport.abort()
