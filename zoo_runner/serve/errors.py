"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from zoo_core.errors import ZooError
from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.prompt import PromptTooLong
from zoo_runner.chat.strict import UnsupportedArgument

_KINDS = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 1000  # it may quote the request


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.body: dict[str, Any] = {
            "error": {
                "message": message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode(),
                "type": _KINDS.get(status, "invalid_request_error"),
                "param": param and param[:_LONGEST_MESSAGE],
                "code": code,
            }
        }

    def response(self) -> JSONResponse:
        return JSONResponse(self.body, self.status, _HEADERS.get(self.status))


def api_error(error: Exception) -> ApiError:
    if isinstance(error, PromptTooLong):
        return ApiError(400, str(error), "context_length_exceeded")
    if isinstance(error, ArgumentError):
        code = "unsupported_parameter" if isinstance(error, UnsupportedArgument) else None
        return ApiError(400, str(error), code, error.name)
    if isinstance(error, ZooError | ClientDisconnect):
        return ApiError(400, str(error))
    return error if isinstance(error, ApiError) else ApiError(500, "internal error")
