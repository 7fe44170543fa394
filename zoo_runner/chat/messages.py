"""A chat in OpenAI's shapes, as `generate` and the server both take it."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field
from pydantic_core import from_json

from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.constraints import Constrained
from zoo_runner.chat.strict import Json, Strict

TEXT_ONLY = "zoo runs text only: it takes no image, video or audio"
_MOST_MESSAGES, _MOST_TOOLS = 10_000, 1_024
_ROLES = {"developer": "system", "function": "tool"}
# LangChain also leaves each of a message's calls among its parts.
_PARTS_WITH_NO_TEXT = ("redacted_thinking", "tool_use", "tool_call", "function_call")


class _Function(Strict, extra="ignore"):
    name: str = ""
    arguments: Json = Field({})

    @pydantic.field_validator("arguments", mode="before")
    @classmethod
    def _decoded(cls, given: object) -> object:
        """OpenAI's API has them as JSON text, and templates want the object.

        A client replays arguments that were cut off for the rest of its chat, so they are taken
        too. They become the value of one argument.
        """
        try:
            decoded = from_json(given.strip() or "{}") if isinstance(given, str) else given
        except (ValueError, TypeError):
            decoded = given
        if decoded is None:
            return {}
        return decoded if isinstance(decoded, dict) else {"arguments": given}


class _ToolCall(Strict, extra="ignore"):
    ignored = frozenset({"type"})  # a client that joins a stream's chunks may repeat it

    id: str | None = None
    type: str = "function"
    function: _Function


class Message(Strict, extra="ignore"):
    """Clients replay a message with fields of their own, so unknown ones are ignored."""

    neutral: ClassVar[Json] = {"tool_calls": [], "images": []}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: list[str] = Field([])
    """The text of each part."""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_ToolCall] | None = Field(None, fail_fast=True)
    tool_call_id: str | None = None
    prefix: Literal[False] = False
    """Some providers' APIs continue a last answer that sets it. zoo does not."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _in_one_spelling(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if given.get("images") or given.get("audio"):
            raise ValueError(TEXT_ONLY)
        texts, thoughts = _texts_and_thoughts(given.get("content") or given.get("refusal") or [])
        # vLLM's newer name for the reasoning, and another that clients send.
        others = [given.get("reasoning"), given.get("thinking"), "\n".join(thoughts)]
        reasoning = next((text for text in others if text and isinstance(text, str)), None)
        fields = given | {"content": texts}
        if reasoning and not given.get("reasoning_content"):
            fields["reasoning_content"] = reasoning
        if given.get("function_call") and not given.get("tool_calls"):  # the API's older shape
            fields["tool_calls"] = [{"function": given["function_call"]}]
        return fields

    def for_template(self, part_separator: str) -> Json:
        fields = self.model_dump(exclude={"prefix"})
        fields |= {
            "role": _ROLES.get(self.role, self.role),
            "content": part_separator.join(self.content),
        }
        return {name: value for name, value in fields.items() if value is not None}


def _texts_and_thoughts(content: Any) -> tuple[list[str], list[str]]:
    texts, thoughts = [], []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case {"type": "thinking" | "reasoning" as kind}:
                thought = part.get(kind) or part.get("text")
                thoughts += [thought] if isinstance(thought, str) else []
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": kind} if kind in _PARTS_WITH_NO_TEXT:
                pass
            case _:
                raise ValueError(f"a part of the content is not text, and {TEXT_ONLY}")
    return texts, thoughts


def _checked_tool(tool: Json) -> Json:
    """It stays a dict, because the order of its keys shows in the prompt."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict):
        raise ValueError('a tool must be {"type": "function", "function": {...}}')
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ValueError("the function needs a name")
    if not isinstance(function.get("parameters"), dict | None):
        raise ValueError("the function's parameters must be a JSON schema")
    shown = {k: v for k, v in function.items() if v is not None and k != "cache_control"}
    return {
        k: shown if k == "function" else v for k, v in tool.items() if k in ("type", "function")
    }


Tool = Annotated[Json, pydantic.AfterValidator(_checked_tool)]


class Chat(Constrained):
    messages: list[Message] = Field(min_length=1, max_length=_MOST_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=_MOST_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json = Field({})
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None

    @property
    def template_arguments(self) -> Json:
        implied: Json = {}
        if (effort := self.reasoning_effort) is not None:
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        if self.enable_thinking is not None:
            implied["enable_thinking"] = self.enable_thinking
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
