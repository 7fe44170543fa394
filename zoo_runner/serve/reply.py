"""The response to a completion. It watches for the client to leave, streamed or not."""

import json
from collections.abc import AsyncIterator
from functools import partial

import anyio
from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from zoo_runner.chat.messages import Json
from zoo_runner.serve.errors import ApiError
from zoo_runner.serve.formats import Formatter
from zoo_runner.serve.worker import ChoiceOutput, Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response):
    def __init__(self, worker: Worker, formatter: Formatter) -> None:
        super().__init__()
        self._worker, self._job, self._formatter = worker, Job(formatter.requests), formatter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._worker.submit(self._job)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
                if self._formatter.body.stream:
                    await self._stream(send)
                else:
                    await (await self._whole())(scope, receive, send)
                tasks.cancel_scope.cancel()
        finally:
            self._worker.release(self._job)

    async def _whole(self) -> Response:
        joined = [ChoiceOutput(index) for index in range(len(self._job.requests))]
        try:
            async for output in self._job.outputs():
                joined[output.index].extend(output)
        except ApiError as error:
            return error.response()
        # Naming the tokens of long prompts takes a while, and other clients must not wait for it.
        answer = partial(self._formatter.answer, joined, with_usage=True)
        return await anyio.to_thread.run_sync(lambda: JSONResponse(answer()))

    async def _stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        async for event in self._events():
            data = f"data: {json.dumps(event)}\n\n".encode()  # ASCII, so no text can end a line
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _events(self) -> AsyncIterator[Json]:
        options = self._formatter.body.stream_options
        try:
            async for output in self._job.outputs():
                yield self._formatter.answer([output], with_usage=options.continuous_usage_stats)
            if options.include_usage:
                yield self._formatter.answer([], with_usage=True)
        except ApiError as error:
            yield error.body


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
