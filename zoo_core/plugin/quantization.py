"""The types of a checkpoint that is already INT8, as its config carries them.

Whichever tool wrote the files, `quantization_config` is put in this one form when they are found.
So the types go wherever the config goes: to other ranks, to a twin, and into a dump.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from zoo_core.compat import QuantConfigCompat
from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Scheme, spellings

METHOD, VERSION = "zoo-int8", 1
ActivationScheme: TypeAlias = Literal["dynamic", "static"] | None
"""How a projection's inputs become INT8: by each token's peak, by a stored scale, or not at all."""


def int8_config(schemes: Mapping[str, Scheme], biases: Collection[str] = ()) -> dict[str, Any]:
    """`schemes` has each quantised weight. `biases` are stored, though the model may lack them."""
    listed = {"schemes": dict(schemes), "biases": sorted(biases)}
    return {"quant_method": METHOD, "version": VERSION, **listed}


def is_int8(config: Mapping[str, Any]) -> bool:
    settings = config.get("quantization_config")
    return isinstance(settings, Mapping) and settings.get("quant_method") == METHOD


@dataclass(frozen=True)
class QuantConfig(QuantConfigCompat):
    """What an INT8 checkpoint stores. It takes the layout's names, whatever the files use."""

    schemes: Mapping[str, Scheme]
    biases: Collection[str]
    aliases: Callable[[str], Sequence[str]]
    declared: Collection[str] = ()
    """The tensors that the model has anyway, such as a router's bias for its choice."""

    @classmethod
    def of(
        cls, config: Mapping[str, Any], aliases: Callable[[str], Sequence[str]]
    ) -> "QuantConfig | None":
        if not is_int8(config):
            return None
        settings = config["quantization_config"]
        if (version := settings.get("version")) != VERSION:
            raise ZooError(f"quantization_config has version {version!r}, not {VERSION}")
        return cls(settings["schemes"], frozenset(settings["biases"]), aliases)

    def scheme(self, name: str) -> Scheme | None:
        """How the weight `name` is stored, or None if it is float."""
        if scheme := self.schemes.get(name):
            return scheme
        return next(filter(None, map(self.schemes.get, spellings(name, self.aliases(name)))), None)

    def activation_scheme(self, name: str) -> ActivationScheme:
        """How the inputs of the projection with the weight `name` are rounded."""
        scheme = self.scheme(name)
        return scheme and ("static" if scheme == "W8A8" else "dynamic")

    def has_bias(self, name: str) -> bool:
        """Whether the weight `name` has a bias beside it that the model does not declare."""
        return name.endswith("weight") and self.stores(name.removesuffix("weight") + "bias")

    def stores(self, bias: str) -> bool:
        """Whether the checkpoint has this bias, which the model does not always declare."""
        if not self.biases or bias in self.declared:
            return False
        return any(spelt in self.biases for spelt in spellings(bias, self.aliases(bias)))


StoredTypes = QuantConfig  # its released name
