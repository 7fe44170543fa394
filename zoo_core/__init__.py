"""A plugin model zoo of PyPTO kernels. Importing it loads neither torch nor pypto."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from zoo_core.discovery.catalog import Family, NamedModel
from zoo_core.discovery.model_hooks import FamilyHooks, ModelHooks
from zoo_core.errors import ZooError
from zoo_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from zoo_runner.api import (
        compile,
        launch,
        load,
        profile,
        races,
        relaunch,
        torch_op,
        tune,
        validate,
    )

__all__ = [
    "Family",
    "FamilyHooks",
    "ModelHooks",
    "NamedModel",
    "ZooError",
    "compile",
    "hookimpl",
    "launch",
    "load",
    "profile",
    "races",
    "relaunch",
    "torch_op",
    "tune",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(import_module("zoo_runner.api"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
