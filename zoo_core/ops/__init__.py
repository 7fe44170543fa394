"""PyPTO code: ops, and the tile helpers that they are written with.

Each module's `__all__` is public. `zoo_core.layers` joins ops with weights.
"""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import zoo_core.plugin.kernel  # noqa: F401  (imports pypto quietly)
from zoo_core.ops.definition import Arguments, Op, op

if TYPE_CHECKING:
    from zoo_core.layers.released import (
        Block,
        Decoder,
        DecoderRunner,
        GatedMlp,
        GroupedQueryAttention,
        Layer,
        Projection,
        RoutedExperts,
    )

__all__ = [
    "Arguments",
    "Block",
    "Decoder",
    "DecoderRunner",
    "GatedMlp",
    "GroupedQueryAttention",
    "Layer",
    "Op",
    "Projection",
    "RoutedExperts",
    "op",
]

# What the first release had in these modules is now in `zoo_core.layers.released`.
_MOVED = {
    "linear": ["linear_residual"],
    "selection": ["select_keys", "selection_kernels"],
    "vocabulary": ["end_kernels"],
}


def _released(module: str, names: list[str], name: str) -> Any:
    if name not in names:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(import_module("zoo_core.layers.released"), name)


__getattr__ = partial(_released, __name__, __all__)
for _name, _moved in _MOVED.items():
    _module = import_module(f"{__name__}.{_name}")
    vars(_module)["__getattr__"] = partial(_released, _module.__name__, _moved)
