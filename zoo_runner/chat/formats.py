"""Find the `ChatFormat` that a checkpoint uses, or that a user names."""

from collections.abc import Mapping
from contextlib import suppress
from pkgutil import resolve_name
from typing import Any

from zoo_core.discovery.catalog import Family
from zoo_core.discovery.registry import Registry
from zoo_core.errors import ZooError
from zoo_core.plugin.chat import ChatFormat


def format_of(family: Family) -> ChatFormat:
    return resolve_name(family.chat_format) if family.chat_format else ChatFormat()


def variant_for(own: ChatFormat, template: object, config: Mapping[str, Any]) -> ChatFormat:
    """`template` is a text, or several by their names, or None."""
    text = "".join(template.values()) if isinstance(template, Mapping) else str(template or "")
    return next((one for one in own.variants if one.fits and one.fits(text, config)), own)


def named_format(name: str, family: Family) -> ChatFormat:
    """One of the family's own, or else one of any installed plugin's."""
    known: dict[str, ChatFormat] = {}
    for other in (family, *(plugin.family for plugin in Registry().plugins)):
        with suppress(Exception):  # a broken plugin harms no other
            own = format_of(other)
            known = {one.name: one for one in (*own.variants, own) if one.name} | known
    if name not in known:
        names = ", ".join(sorted(known)) or "none"
        raise ZooError(f"there is no chat format {name!r}: the installed plugins have {names}")
    return known[name]
