"""Match a checkpoint's tensors with a layout by their names, which needs only the index."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.plugin.layout import Layout, Stored, spellings
from zoo_runner.checkpoint import int8, quantized
from zoo_runner.checkpoint.shards import UNDESCRIBED

_NAMES_SHOWN = 3
_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.weight")
_LAYER = re.compile(r".*?\.\d+(?=\.)")
# Old checkpoints store these tables. As in transformers, the config decides them.
_DERIVED = re.compile(r"(^|\.)(rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)$")


@dataclass(frozen=True)
class Place:
    """A tensor of the files; or one expert's matrix in a tensor that holds them all."""

    name: str
    expert: int | None = None
    half: int | None = None
    """Of a fused gate and up."""


@dataclass
class Accounts:
    places: dict[str, Place] = field(default_factory=dict)
    """By the layout's names."""
    beside: dict[str, dict[str, str]] = field(default_factory=dict)
    """The scales and offsets of each quantised matrix, by their suffixes."""
    zeros: list[str] = field(default_factory=list)
    """Biases that a quantiser added where the model has no use for one. They must be zero."""
    repeats: dict[str, str] = field(default_factory=dict)
    """Tensors that must equal another."""
    skipped: dict[str, int] = field(default_factory=dict)
    """How many tensors lie under each prefix that the model knowingly leaves out."""
    foreign: list[str] = field(default_factory=list)
    """Tensors of modules that this model does not have."""

    def announce(self, where: object) -> None:
        for prefix, count in self.skipped.items():
            progress.notice(f"Skipping {prefix}* ({count} stored), which is not run")
        if self.foreign:
            progress.warn(
                f"Skipping {_some(self.foreign)} in {where}: config.json gives the model no such "
                "module, so transformers would not load it either"
            )


def account(where: object, names: Collection[str], layout: Layout) -> Accounts:
    """Raise if a tensor is missing, or if one that is left over belongs to a module that runs."""
    found = Accounts()
    for name, stored in layout.items():
        if place := _place_of(name, stored, names):
            found.places[name] = place
    missing = [n for n, stored in layout.items() if n not in found.places and not stored.optional]
    for name, place in found.places.items():
        found.beside[name] = own = _beside(place, layout[name], names)
        if layout[name].scheme and not layout[name].optional:
            absent = (s for s in int8.required(layout[name], own) if s not in own)
            missing += [place.name.removesuffix("weight") + suffix for suffix in absent]
    if missing:
        raise ZooError(f"{where} lacks {_some(missing)}")
    used = {place.name for place in found.places.values()}
    used.update(name for own in found.beside.values() for name in own.values())
    running = {_owner(p.name) for name, p in found.places.items() if not layout[name].optional}
    running |= {_owner(name) for name in layout if not _LAYER.match(name)}  # such as a tied head
    running.discard("")
    prefixes = [name[:-1] for name in layout if name.endswith("*")]
    is_int8, unused = any(stored.scheme for stored in layout.values()), list[str]()
    for name in (name for name in names if name not in used and not _DERIVED.search(name)):
        once = name.replace(".module.", ".")
        if prefix := next((p for p in prefixes if _is_under(name, p)), None):
            found.skipped[prefix] = found.skipped.get(prefix, 0) + 1
        elif is_int8 and once != name and once in names:  # ModelSlim's oldest norms
            found.repeats[name] = once
        elif is_int8 and name.endswith(".bias") and name.removesuffix("bias") + "weight" in used:
            found.zeros.append(name)
        else:
            (unused if _owner(name) in running else found.foreign).append(name)
    if unused:
        message = f"{where} has {_some(unused)}, which the model would not use"
        if not is_int8 and unused[0].rpartition(".")[2] in int8.SUFFIXES:
            message += f". {UNDESCRIBED}"
        raise ZooError(message)
    return found


def _is_under(name: str, prefix: str) -> bool:
    return any(spelt.startswith(prefix) for spelt in spellings(name))


def _place_of(name: str, stored: Stored, names: Collection[str]) -> Place | None:
    if name in names:
        return Place(name)
    spelt = spellings(name, stored.aliases)
    if own := next((own for own in spelt if own in names), None):
        return Place(own)
    for match in filter(None, map(_EXPERT.fullmatch, spelt)):
        module, expert, part = match.groups()
        half = {"gate": 0, "up": 1}.get(part)
        if (fused := f"{module}.{'down' if half is None else 'gate_up'}_proj") in names:
            return Place(fused, int(expert), half)
    return None


def _beside(place: Place, stored: Stored, names: Collection[str]) -> dict[str, str]:
    if len(stored.shape) != 2 or stored.dtype:
        return {}
    if stored.scheme:
        return int8.names_beside(place.name, names)
    candidates = quantized.scale_names(place.name, fused=place.expert is not None)
    return next(({"scale": name} for name in candidates if name in names), {})


def _owner(name: str) -> str:
    """The layer that a tensor is in, or else its module."""
    bare = name.removeprefix("model.")
    return layer[0] if (layer := _LAYER.match(bare)) else bare.rpartition(".")[0]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"
