"""The response to a completion. It watches for the client to leave, streamed or not."""

import json
from collections.abc import AsyncIterator

import anyio
from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from zoo_core.serve.errors import ApiError
from zoo_core.serve.formats import Format, Json
from zoo_core.serve.worker import Job, Piece, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response):
    def __init__(self, worker: Worker, job: Job, form: Format, stream_usage: bool) -> None:
        super().__init__()
        self._worker, self._job, self._form, self._stream_usage = worker, job, form, stream_usage

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.submit(self._job)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                if self._form.streamed:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
                tasks.cancel_scope.cancel()
        finally:
            self._worker.release(self._job)

    async def _whole(self) -> Response:
        requests = self._job.requests
        joined = [Piece(index) for index in range(len(requests))]
        try:
            async for piece in self._job.pieces():
                joined[piece.index].extend(piece)
        except ApiError as error:
            return error.response()
        return JSONResponse(self._form.answer(joined, requests))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for event in self._events():
            data = f"data: {json.dumps(event)}\n\n".encode()  # ASCII, so no text can end a line
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncIterator[Json]:
        try:
            async for piece in self._job.pieces():
                yield self._form.answer([piece])
            if self._stream_usage:
                yield self._form.answer([], self._job.requests)
        except ApiError as error:
            yield error.body


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
