"""The type of each matrix in a compressed-tensors checkpoint, from its config and its index."""

import re
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any

import pydantic

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Scheme


class _Arguments(pydantic.BaseModel):
    num_bits: int = 16
    type: str = "int"
    strategy: str | None = None
    group_size: pydantic.StrictFloat | None = None
    symmetric: pydantic.StrictBool = True
    dynamic: Any = False


class _Group(pydantic.BaseModel):
    targets: list[str] = []
    format: str | None = None
    weights: _Arguments | None = None
    input_activations: _Arguments | None = None
    output_activations: Any = None
    activation_use_clip: pydantic.StrictBool = False

    @cached_property
    def inputs(self) -> _Arguments:
        return self.input_activations or _Arguments()

    @cached_property
    def names(self) -> frozenset[str]:
        return frozenset(self.targets)

    @cached_property
    def targets_a_class(self) -> bool:
        return any(target.isidentifier() and not target.islower() for target in self.targets)

    @cached_property
    def patterns(self) -> list[re.Pattern[str]]:
        try:
            return [re.compile(t[3:]) for t in self.targets if t.startswith("re:")]
        except re.error as error:
            raise ZooError(
                f"config.json: the target re:{error.pattern!s} is bad: {error}"
            ) from error

    def check(self, where: str) -> None:
        weights, inputs = self.weights or _Arguments(), self.inputs
        _require(f"{where}'s scheme", f"W{weights.num_bits}A{inputs.num_bits}", "W8A8", "W4A8")
        _require(f"{where}.format", self.format or "int-quantized", "int-quantized")
        _require(f"{where}.output_activations", self.output_activations, None)
        _require(f"{where}.activation_use_clip", self.activation_use_clip, False)
        _require(f"{where}.weights.type", weights.type, "int")
        implied = "group" if (weights.group_size or 0) > 0 else "channel"
        _require(f"{where}.weights.strategy", weights.strategy or implied, "channel", "tensor")
        _require(f"{where}.weights.symmetric", weights.symmetric, True)
        where += ".input_activations"
        _require(f"{where}.type", inputs.type, "int")
        _require(f"{where}.dynamic", inputs.dynamic, True, False)
        strategy = "token" if inputs.dynamic else "tensor"
        _require(f"{where}.strategy", inputs.strategy or "tensor", strategy)
        if inputs.dynamic:
            _require(f"{where}.symmetric", inputs.symmetric, True)


class _Sparsity(pydantic.BaseModel):
    format: str = "dense"


class _Settings(pydantic.BaseModel):
    format: Any = None
    kv_cache_scheme: Any = None
    transform_config: Any = None
    sparsity_config: _Sparsity | None = None
    moe_sparsity_config: _Sparsity | None = None
    config_groups: dict[str, _Group] | None = None


def schemes_of(
    settings: Mapping[str, Any], list_names: Callable[[], Collection[str]]
) -> dict[str, Scheme]:
    """A module is quantised if it has a scale. Its group says what else it must have."""
    groups = _checked_groups(settings)
    names, schemes = set(list_names()), dict[str, Scheme]()
    for weight in sorted(name for name in names if name.endswith(".weight")):
        module = weight.removesuffix(".weight")
        if f"{module}.weight_scale" not in names:
            if f"{module}.scale" not in names:
                continue
            # CANN's converter names them so. It packs 4-bit codes, with a bias for its operator.
            for key, group in groups.items():
                bits = group.weights and group.weights.num_bits
                _require(f"config_groups.{key}.weights.num_bits, for {module}.scale,", bits, 8)
        schemes[weight] = _scheme(module, _groups_of(module, groups.values()), names)
    return schemes


def _checked_groups(given: Mapping[str, Any]) -> dict[str, _Group]:
    try:
        settings = _Settings.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        wanted = re.sub(r"^Input| or instance of \w+", "", first["msg"])
        key = ".".join(map(str, ["quantization_config", *first["loc"]]))
        raise ZooError(f"config.json: {key} is {first['input']!r}, but it{wanted}") from error
    _require("format", settings.format, "int-quantized", "mixed-precision")
    _require("kv_cache_scheme", settings.kv_cache_scheme, None)
    _require("transform_config", settings.transform_config or None, None)
    for key in ("sparsity_config", "moe_sparsity_config"):
        _require(f"{key}.format", (getattr(settings, key) or _Sparsity()).format, "dense")
    if not settings.config_groups:
        raise ZooError("config.json: compressed-tensors needs config_groups")
    for key, group in settings.config_groups.items():
        group.check(f"config_groups.{key}")
    return settings.config_groups


def _groups_of(module: str, groups: Collection[_Group]) -> Collection[_Group]:
    """As in compressed-tensors, a name comes before a pattern, and a pattern before a class.

    A file does not tell a module's class, so more than one group may be left.
    """
    return (
        [group for group in groups if module in group.names]
        or [group for group in groups if any(p.match(module) for p in group.patterns)]
        or [group for group in groups if group.targets_a_class]
        or groups
    )


def _scheme(module: str, groups: Collection[_Group], names: Collection[str]) -> Scheme:
    static = [group.inputs for group in groups if not group.inputs.dynamic]
    scale, zero_point = f"{module}.input_scale", f"{module}.input_zero_point"
    if scale not in names:
        if len(static) == len(groups) or (static and zero_point in names):
            raise ZooError(f"the tensor {scale} is missing, but its group is static")
        return "W8A8_DYNAMIC"
    if not static:
        raise ZooError(f"the tensor {scale} is stored, but its group in config_groups is dynamic")
    if zero_point not in names and not any(inputs.symmetric for inputs in static):
        raise ZooError(f"the tensor {zero_point} is missing, but its group is asymmetric")
    return "W8A8"


def _require(what: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise ZooError(
            f"config.json: compressed-tensors' {what} is {value!r}, "
            f"and zoo runs only {' or '.join(map(repr, supported))}"
        )
