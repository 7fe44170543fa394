"""The base of every model of a request's JSON, and the errors that it gives."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, ClassVar

import pydantic

from zoo_core.host.arguments import ArgumentError

Json = dict[str, Any]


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
        kept, known = {}, _field_names(cls)
        for name, value in fields.items():
            if value is not None and name not in cls.ignored and value != cls.neutral.get(name):
                kept[name] = value
                # pydantic would report every unknown field, however many there are.
                if name not in known and cls.model_config["extra"] == "forbid":
                    break
        return kept


@cache
def _field_names(model: type[pydantic.BaseModel]) -> set[str]:
    return {field.alias or name for name, field in model.model_fields.items()}


@contextmanager
def explained(model: type[pydantic.BaseModel]) -> Iterator[None]:
    """Turns pydantic's report into one sentence about the first field at fault."""
    try:
        yield
    except pydantic.ValidationError as error:
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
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
