"""PyPTO building blocks that families share.

The names exported here are public. The modules behind them change as kernels are tuned.
"""

import zoo_core.ascend.graph  # noqa: F401  (imports pypto quietly)
from zoo_core.ops.blocks import GatedMlp, GroupedQueryAttention
from zoo_core.ops.decoder import Block, Decoder, DecoderRunner, Layer
from zoo_core.ops.experts import RoutedExperts
from zoo_core.ops.projection import Projection

__all__ = [
    "Block",
    "Decoder",
    "DecoderRunner",
    "GatedMlp",
    "GroupedQueryAttention",
    "Layer",
    "Projection",
    "RoutedExperts",
]
