"""The requests that are understood. Anything that would be ignored is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from zoo_core.runtime.checkpoint.tokenizer import Turn
from zoo_core.runtime.engine.engine import TEXT_ONLY, Prompt
from zoo_core.runtime.engine.sampling import MOST_LOGPROBS, Sampling
from zoo_core.serve.errors import ApiError

_MOST_STOPS, _LONGEST_STOP = 16, 256
# Clients send these unasked. They are taken only at the value that changes nothing.
_NEUTRAL: dict[str, object] = {
    **dict.fromkeys(("n", "best_of", "repetition_penalty"), 1),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "min_p"), 0),
    **dict.fromkeys(("echo", "store"), False),
    "logit_bias": {},
    "suffix": "",
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    # And these, in an earlier answer that is sent back as a turn.
    "tool_calls": [],
    "annotations": [],
}

Count = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=_LONGEST_STOP)]
Parsed = TypeVar("Parsed", bound="Body")


class _Strict(pydantic.BaseModel, extra="forbid", strict=True):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {k: v for k, v in fields.items() if v is not None and v != _NEUTRAL.get(k)}


class StreamOptions(_Strict):
    include_usage: bool = False


class Body(_Strict):
    model: str | None = None
    max_tokens: Count | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    stop: list[Stop] = Field([], max_length=_MOST_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def _sampling(self, max_tokens: int, logprobs: int | None) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=max(self.top_k, 0),
            seed=None if self.seed is None else self.seed % 2**63,
            ignore_eos=self.ignore_eos,
            stop=self.stop,
            logprobs=logprobs,
        )


class CompletionBody(Body):
    prompt: Any
    logprobs: TopCount | None = None

    @property
    def prompts(self) -> list[Prompt]:
        """One text or list of ids, or a list of either."""
        several = isinstance(self.prompt, list) and any(
            isinstance(p, str | list) for p in self.prompt
        )
        return self.prompt if several else [self.prompt]

    def sampling(self) -> Sampling:
        return self._sampling(self.max_tokens or 16, self.logprobs)


class Message(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: str

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise ValueError(f"a part is not text, and {TEXT_ONLY}")
        return "\n".join(part["text"] for part in content)


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def turns(self) -> list[Turn]:
        roles = {"developer": "system"}
        return [{"role": roles.get(m.role, m.role), "content": m.content} for m in self.messages]

    def sampling(self, context_limit: int) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        most = self.max_completion_tokens or self.max_tokens or context_limit
        return self._sampling(most, self.top_logprobs if self.logprobs else None)


def parse(schema: type[Parsed], body: bytes) -> Parsed:
    try:
        return schema.model_validate_json(body)
    except pydantic.ValidationError as error:
        raise _explained(error.errors()[0]) from error


def _explained(problem: Mapping[str, Any]) -> ApiError:
    param = ".".join(map(str, problem["loc"])) or None
    if problem["type"] == "extra_forbidden":
        only = f", other than as {_NEUTRAL[param]!r}" if param in _NEUTRAL else ""
        return ApiError(400, f"{param} is not supported{only}", "unsupported_parameter", param)
    cause = problem["msg"].removeprefix("Value error, ")
    return ApiError(400, f"{param or 'the body'}: {cause}", param=param)
