"""PyPTO code: ops, and the tile helpers that they are written with.

Each module's `__all__` is public. `zoo_core.layers` joins ops with weights.
"""

from typing import TYPE_CHECKING

import zoo_core.plugin.kernel  # noqa: F401  (imports pypto quietly)
from zoo_core.ops.definition import Arguments, Op, op

if TYPE_CHECKING:
    from zoo_core.layers.compat import (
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


def __getattr__(name: str) -> object:
    """The first release's blocks, which are built on the layers and so are imported on use."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from zoo_core.layers import compat

    return getattr(compat, name)
