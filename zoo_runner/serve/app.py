"""The routes, and what is checked before a request joins the queue."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from zoo_core.errors import ZooError
from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.answer import AnswerForm
from zoo_runner.chat.messages import Json, UnsupportedArgument
from zoo_runner.engine.engine import Prompt, PromptTooLong
from zoo_runner.engine.request import Request as EngineRequest
from zoo_runner.engine.sampling import Sampling
from zoo_runner.serve.errors import ApiError
from zoo_runner.serve.formats import ChatFormatter, CompletionFormatter, Formatter
from zoo_runner.serve.reply import Reply
from zoo_runner.serve.schemas import Body, ChatBody, CompletionBody
from zoo_runner.serve.worker import Worker

Parsed = TypeVar("Parsed", bound=Body)

_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 2**20, 16


class Routes:
    """`names` are those that a request may call the model by. Answers use the first.

    `defaults` are sampling settings, for the requests that do not give their own.
    """

    def __init__(
        self, worker: Worker, names: Sequence[str], api_key: str | None, defaults: Json
    ) -> None:
        self._worker, self._engine = worker, worker.engine
        self._names, self._api_key, self._defaults = names, api_key, defaults
        self._started = int(time.time())

    def app(self) -> FastAPI:
        guarded = APIRouter(dependencies=[Depends(self._authorise)])
        guarded.get("/metrics")(self.metrics)
        guarded.get("/v1/models")(self.models)
        guarded.get("/v1/models/{name:path}")(self.model)
        guarded.post("/v1/completions")(self.completions)
        guarded.post("/v1/chat/completions")(self.chat)
        app = FastAPI(openapi_url=None)
        app.get("/health")(self.health)
        app.include_router(guarded)
        for kind in (ApiError, ZooError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    async def health(self) -> Json:
        return {"status": "ok", "platform": self._engine.network.platform.name}

    async def metrics(self) -> Response:
        text = generate_latest(self._worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._names[0])]}

    async def model(self, name: str) -> Json:
        self._require_served(name)
        return {
            "id": self._names[0],
            "object": "model",
            "created": self._started,
            "owned_by": self._engine.network.plugin.distribution,
            "max_model_len": self._engine.context_limit,
        }

    async def completions(self, request: Request) -> Response:
        body = await self._read(request, CompletionBody)
        self._worker.require_room(len(body.prompts) * body.n)
        return Reply(self._worker, await asyncio.to_thread(self._completion, body))

    async def chat(self, request: Request) -> Response:
        body = await self._read(request, ChatBody)
        self._worker.require_room(body.n)
        return Reply(self._worker, await asyncio.to_thread(self._chat, body))

    def _completion(self, body: CompletionBody) -> Formatter:
        engine, samplings = self._engine, body.samplings(self._defaults)
        prompts = [engine.encode(prompt) for prompt in body.prompts]
        form = AnswerForm(schema=body.response_format.required_schema)
        requests = [self._request(p, sampling, form) for p in prompts for sampling in samplings]
        echoes = [self._text_of(prompt) for prompt in body.prompts if body.echo]
        return CompletionFormatter(self._names[0], engine, body, requests, echoes)

    def _chat(self, body: ChatBody) -> Formatter:
        samplings = body.samplings(self._defaults, self._engine.context_limit)
        prompt, form = self._engine.encode_chat(body)
        requests = [self._request(prompt, sampling, form) for sampling in samplings]
        return ChatFormatter(self._names[0], self._engine, body, requests)

    def _request(self, prompt: list[int], sampling: Sampling, form: AnswerForm) -> EngineRequest:
        if sampling.max_tokens and len(prompt) == self._engine.context_limit:
            raise PromptTooLong(f"the prompt's {len(prompt)} tokens fill the whole context")
        return self._engine.request(prompt, sampling, form)

    def _text_of(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        engine = self._engine
        return engine.tokenizer.decode(prompt, special=True) if engine.has_tokenizer else ""

    async def _authorise(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        same = secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not same:
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def _read(self, request: Request, schema: type[Parsed]) -> Parsed:
        # A web page can post other types to this machine without the browser asking first.
        if not request.headers.get("content-type", "").lower().startswith("application/json"):
            raise ApiError(415, "send the header Content-Type: application/json")
        limit = _BODY_BYTES + _BODY_BYTES_PER_TOKEN * self._engine.context_limit
        too_large = ApiError(413, f"the body is over the limit of {limit:,} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        received = bytearray()
        async for part in request.stream():
            received += part
            if len(received) > limit:
                raise too_large
        body = schema.parse(bytes(received))
        self._require_served(body.model or self._names[0])
        return body

    def _require_served(self, name: str) -> None:
        if name.casefold() not in map(str.casefold, self._names):
            message = f"this server runs {self._names[0]!r}, not {name!r}"
            raise ApiError(404, message, "model_not_found", "model")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, PromptTooLong):
        error = ApiError(400, str(error), "context_length_exceeded")
    elif isinstance(error, ArgumentError):
        code = "unsupported_parameter" if isinstance(error, UnsupportedArgument) else None
        error = ApiError(400, str(error), code, error.name)
    elif isinstance(error, ZooError | ClientDisconnect):
        error = ApiError(400, str(error))
    return (error if isinstance(error, ApiError) else ApiError(500, "internal error")).response()
