"""The JSON types that a tool's schema allows for an argument that the model wrote as plain text."""

from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

from zoo_runner.chat.strict import Json

Types = set[str] | None
"""None stands for a schema that does not say."""

_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}
_NAMES |= {list: "array", dict: "object", type(None): "null"}
_IMPLIED = {"properties": "object", "items": "array", "prefixItems": "array"}
_MOST_VISITS = 2_000  # for one call, since this runs in the engine's step
_ITEMS_IN_A_VISIT = 50


def json_type(value: object) -> str:
    return _NAMES.get(type(value), "array")


class ArgumentTypes:
    def __init__(self, parameters: Json | None) -> None:
        self._root = parameters
        self._visits = 0

    def of(self, key: str, text: str) -> Types:
        """Raises ValueError for a schema that is too large to follow."""

        def of_property(schema: Json) -> Types:
            properties = schema.get("properties")
            named = properties.get(key) if isinstance(properties, dict) else None
            own = schema.get("additionalProperties") if named is None else named
            return self._combined(own, partial(_declared, text), of_value=True)

        return self._combined(self._root, of_property, of_value=False)

    def _combined(
        self,
        schema: Any,
        read: Callable[[Json], Types],
        refs: tuple[str, ...] = (),
        *,
        of_value: bool,
    ) -> Types:
        """What `read` finds in the schema, and in those that it refers to or is made of."""
        schema = schema if isinstance(schema, dict) else {}
        scanned = [schema.get(keyword) for keyword in ("enum", "type", "$ref")]
        items = sum(len(value) for value in scanned if isinstance(value, list | str))
        self._visits += 1 + items // _ITEMS_IN_A_VISIT
        if self._visits > _MOST_VISITS:
            raise ValueError("the schema is too large")
        follow = partial(self._combined, read=read, refs=refs, of_value=of_value)
        found = [read(schema), *map(follow, _listed(schema.get("allOf")))]
        if isinstance(ref := schema.get("$ref"), str) and ref not in refs:
            found.append(follow(self._resolved(ref), refs=(*refs, ref)))
        for keyword in ("anyOf", "oneOf"):
            choices = [*map(follow, _listed(schema.get(keyword)))]
            if any(choices):  # a choice with no type takes the text as it is
                untyped = {"string"} if of_value else set()
                found.append(set().union(*(choice or untyped for choice in choices)))
        known = [types for types in found if types]
        types = set.intersection(*known) if known else None
        return types | {"null"} if types and schema.get("nullable") is True else types

    def _resolved(self, ref: str) -> Any:
        target: Any = self._root
        for part in unquote(ref).split("/")[1:]:
            name = part.replace("~1", "/").replace("~0", "~")
            if isinstance(target, list) and name.isdecimal() and int(name) < len(target):
                target = target[int(name)]
            else:
                target = target.get(name) if isinstance(target, dict) else None
        return target if ref.startswith("#") else None


def _declared(text: str, schema: Json) -> Types:
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    if text in values:
        return {"string"}
    declared = schema.get("type")
    names = {name for name in _NAMES.values() if name == declared or name in _listed(declared)}
    names = names or {_NAMES.get(kind, "array") for kind in set(map(type, values))}
    names = names or {name for keyword, name in _IMPLIED.items() if keyword in schema}
    return (names | {"integer"} if "number" in names else names) or None


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
