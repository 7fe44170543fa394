"""The fields that hold an answer's content to a schema or a grammar: OpenAI's, and vLLM's."""

import json
from typing import ClassVar, Literal, NamedTuple, Self

import pydantic
from pydantic import Field

from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.strict import Json, Strict

_ANY_OBJECT = {"type": "object"}


class Constraint(NamedTuple):
    field: str
    """The request's field that asks for it."""
    kind: Literal["json", "regex", "choice", "grammar"]
    text: str
    """A schema or a list of choices is given as JSON."""


class _JsonSchema(Strict):
    ignored = frozenset({"name", "description", "strict"})

    value: Json = Field({}, alias="schema")


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, which needs it")
        return self

    def constraints(self) -> list[Constraint]:
        if self.type == "text":
            return []
        schema = self.json_schema.value if self.json_schema else _ANY_OBJECT
        return [Constraint("response_format", "json", json.dumps(schema))]


class _StructuredOutputs(Strict):
    ignored = frozenset({"disable_any_whitespace", "disable_fallback"})
    neutral: ClassVar[Json] = {"disable_additional_properties": False}

    json_schema: Json | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, fail_fast=True)
    grammar: str | None = None

    def constraints(self) -> list[Constraint]:
        given: list[tuple[Literal["json", "regex", "choice", "grammar"], object]] = [
            ("json", self.json_schema),
            ("json", _ANY_OBJECT if self.json_object else None),
            ("regex", self.regex),
            ("choice", self.choice),
            ("grammar", self.grammar),
        ]
        return [
            Constraint("structured_outputs", kind, v if isinstance(v, str) else json.dumps(v))
            for kind, v in given
            if v is not None
        ]


class Constrained(Strict):
    response_format: _ResponseFormat = _ResponseFormat()
    structured_outputs: _StructuredOutputs = _StructuredOutputs.model_validate({})

    def constraint(self) -> Constraint | None:
        given = [*self.response_format.constraints(), *self.structured_outputs.constraints()]
        if len(given) > 1:
            message = "structured_outputs and response_format can set only one constraint together"
            raise ArgumentError(message, "structured_outputs")
        return given[0] if given else None
