"""The response to a completion. It watches for the client to leave, streamed or not."""

from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import anyio
from fastapi.responses import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from zoo_core.errors import ZooError
from zoo_runner.chat.strict import Json
from zoo_runner.serve.errors import ApiError, api_error
from zoo_runner.serve.formats import Formatter
from zoo_runner.serve.preprocessing import check_logprobs
from zoo_runner.serve.worker import ChoiceOutput, Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Reply(Response):
    """`submit` preprocesses the request and queues it. A client that leaves cancels that too."""

    def __init__(
        self, worker: Worker, submit: Callable[[], Awaitable[tuple[Job, Formatter]]]
    ) -> None:
        super().__init__()
        self._worker, self._submit = worker, submit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(_cancel_on_disconnect, receive, tasks.cancel_scope)
            try:
                await self._respond(scope, receive, send)
            except (ApiError, ZooError) as error:
                await api_error(error).response()(scope, receive, send)
            tasks.cancel_scope.cancel()

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        job, formatter = await self._submit()
        try:
            if formatter.body.stream:
                await _stream(job, formatter, send)
            else:
                await (await _whole(job, formatter))(scope, receive, send)
        finally:
            self._worker.release(job)


async def _whole(job: Job, formatter: Formatter) -> Response:
    joined, tokens = [ChoiceOutput(index) for index in range(len(job.requests))], 0
    async for output in job.outputs():
        joined[output.index].extend(output)
        tokens += len(output.logprobs)
        check_logprobs(tokens, job.requests[0].sampling)
    answer = partial(formatter.answer, joined, with_usage=True)
    data = await anyio.to_thread.run_sync(lambda: _encoded(answer()))
    return Response(data, media_type="application/json")


async def _stream(job: Job, formatter: Formatter, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for event in _events(job, formatter):
        body = b"data: %s\n\n" % event
        await send({"type": "http.response.body", "body": body, "more_body": True})
        await anyio.lowlevel.checkpoint()  # or a backlog of events would keep the loop to itself
    await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _events(job: Job, formatter: Formatter) -> AsyncIterator[bytes]:
    options, echoes = formatter.body.stream_options, job.requests[0].sampling.echo

    def chunks(output: ChoiceOutput) -> list[bytes]:
        return [*map(_encoded, formatter.chunks(output, with_usage=options.continuous_usage_stats))]

    try:
        async for output in job.outputs():
            # Only an echo makes a chunk large.
            for event in (
                await anyio.to_thread.run_sync(chunks, output) if echoes else chunks(output)
            ):
                yield event
        if options.include_usage:
            yield _encoded(formatter.answer([], with_usage=True))
    except ApiError as error:
        yield _encoded(error.body)


def _encoded(answer: Json) -> bytes:
    """In ASCII, so that no text can end a stream's line. It is far quicker than `json.dumps`."""
    return to_json(answer, ensure_ascii=True, inf_nan_mode="null")


async def _cancel_on_disconnect(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
