"""A chat in OpenAI's shapes, as `generate` and the server both take it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from zoo_core.host.arguments import ArgumentError

Json = dict[str, Any]

TEXT_ONLY = "zoo runs text only: it takes no image, video or audio"


class UnsupportedArgument(ArgumentError):
    """It would change the answer, and zoo cannot honour it."""


class Strict(pydantic.BaseModel, extra="forbid", strict=True):
    """An unknown field is refused, unless it is null or is known to change nothing."""

    ignored: ClassVar[frozenset[str]] = frozenset()
    """The fields that change nothing, whatever their values."""
    neutral: ClassVar[Json] = {}
    """The fields that are taken only at the value that changes nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_what_changes_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None and name not in cls.ignored and value != cls.neutral.get(name)
        }


@contextmanager
def explained(model: type[pydantic.BaseModel]) -> Iterator[None]:
    """Turns pydantic's report into one sentence about the first field at fault."""
    try:
        yield
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"])) or None
        if problem["type"] == "extra_forbidden":
            neutral = getattr(model, "neutral", {})
            only = f", other than as {neutral[name]!r}" if name in neutral else ""
            raise UnsupportedArgument(f"{name} is not supported{only}", name) from error
        if problem["type"].endswith("_than_equal") and name in model.model_fields:
            least, *most = model.model_fields[name].metadata
            wanted = f"from {least.ge} to {most[0].le}" if most else f"at least {least.ge}"
            raise ArgumentError(f"{name} must be {wanted}, not {problem['input']}", name) from error
        cause = problem["msg"].removeprefix("Value error, ")
        raise ArgumentError(f"{name or 'the body'}: {cause}", name) from error


class _Function(pydantic.BaseModel, strict=True):
    name: str
    arguments: Json = {}

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _decoded(cls, arguments: object) -> object:
        """OpenAI's API has them as JSON text, and templates want the object."""
        if arguments is not None and not isinstance(arguments, str):
            return arguments
        try:
            return json.loads(arguments or "{}")
        except (ValueError, RecursionError) as error:
            raise ValueError(f"not valid JSON: {error}") from error


class _ToolCall(pydantic.BaseModel, strict=True):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class Message(Strict):
    ignored = frozenset({"annotations", "parsed"})  # of an earlier answer that is sent back
    neutral: ClassVar[Json] = {"tool_calls": [], "refusal": "", "prefix": False}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @pydantic.field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        for part in content:
            if not isinstance(part, dict) or not isinstance(part.get("text"), str):
                raise ValueError(f"a part is not text, and {TEXT_ONLY}")
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> Json:
        fields = {name: value for name, value in self.model_dump().items() if value is not None}
        if reasoning := fields.pop("reasoning", None):  # vLLM's newer name for it
            fields.setdefault("reasoning_content", reasoning)
        return fields | {"role": "system" if self.role == "developer" else self.role}


class _JsonSchema(Strict):
    ignored = frozenset({"name", "description", "strict"})

    value: Json = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, which needs it")
        return self

    @property
    def required_schema(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.value
        return {"type": "object"} if self.type == "json_object" else None


def _checked_tool(tool: Json) -> Json:
    """It stays a dict, because the order of its keys shows in the prompt."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict):
        raise ValueError('a tool must be {"type": "function", "function": {...}}')
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ValueError("the function needs a name")
    if not isinstance(function.get("parameters"), dict | None):
        raise ValueError("the function's parameters must be a JSON schema")
    return tool | {"function": {k: v for k, v in function.items() if v is not None}}


Tool = Annotated[Json, pydantic.AfterValidator(_checked_tool)]


class Chat(Strict):
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat()
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None

    @property
    def template_arguments(self) -> Json:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        effort = self.reasoning_effort
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return implied | self.chat_template_kwargs

    @property
    def forced_tools(self) -> list[Json]:
        """The tools of which the answer must call one, if it must."""
        if self.tool_choice in ("auto", "none"):
            return []
        if isinstance(self.tool_choice, str):
            tools, missing = self.tools, "is required, but there are no tools"
        else:
            name = self.tool_choice["function"]["name"]
            tools = [tool for tool in self.tools if tool["function"]["name"] == name]
            missing = f"names {name!r}, which is not one of the tools"
        if not tools:
            raise ArgumentError(f"tool_choice {missing}", "tool_choice")
        return tools
