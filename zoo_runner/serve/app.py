"""The routes, and what is checked before a request's body is parsed."""

import secrets
import time
from collections.abc import Sequence
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from zoo_core.errors import ZooError
from zoo_runner.chat.strict import Json
from zoo_runner.serve.errors import ApiError, api_error
from zoo_runner.serve.preprocessing import Preprocessor
from zoo_runner.serve.reply import Reply
from zoo_runner.serve.schemas import ChatBody, CompletionBody
from zoo_runner.serve.worker import Worker

_BODY_BYTES, _BODY_BYTES_PER_TOKEN = 2**20, 16


class Routes:
    """`names` are those that a request may call the model by. Answers use the first.

    `defaults` are sampling settings, for the requests that do not give their own.
    """

    def __init__(
        self, worker: Worker, names: Sequence[str], api_key: str | None, defaults: Json
    ) -> None:
        self._worker, self._engine = worker, worker.engine
        self._names, self._api_key = names, api_key
        self._preprocessor = Preprocessor(worker, names, defaults)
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

    async def health(self) -> Response:
        status = self._worker.status
        answer = {"status": status, "platform": self._engine.network.platform.name}
        return JSONResponse(answer, 200 if status == "ok" else 503)

    async def metrics(self) -> Response:
        text = generate_latest(self._worker.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def models(self) -> Json:
        return {"object": "list", "data": [await self.model(self._names[0])]}

    async def model(self, name: str) -> Json:
        self._preprocessor.require_served(name)
        return {
            "id": self._names[0],
            "object": "model",
            "created": self._started,
            "owned_by": self._engine.network.plugin.distribution,
            "max_model_len": self._engine.context_limit,
        }

    async def completions(self, request: Request) -> Response:
        data = await self._read(request)
        return Reply(self._worker, partial(self._preprocessor.submit, CompletionBody, data))

    async def chat(self, request: Request) -> Response:
        data = await self._read(request)
        return Reply(self._worker, partial(self._preprocessor.submit, ChatBody, data))

    async def _authorise(self, request: Request) -> None:
        if self._api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        same = secrets.compare_digest(key.encode("latin-1"), self._api_key.encode())
        if scheme.lower() != "bearer" or not same:
            raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")

    async def _read(self, request: Request) -> bytes:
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
        return bytes(received)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    return api_error(error).response()
