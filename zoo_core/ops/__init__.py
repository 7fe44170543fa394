"""PyPTO code: ops, and the tile helpers that they are written with.

Each module's `__all__` is public. `zoo_core.layers` joins ops with weights.
"""

from typing import TYPE_CHECKING

import zoo_core.plugin.kernel  # noqa: F401  (imports pypto quietly)
from zoo_core.ops.compat import forwarding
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


__getattr__ = forwarding(__name__, *__all__)
