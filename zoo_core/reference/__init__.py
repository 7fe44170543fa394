"""The reference side of a validation: transformers in FP32, a module's weights at a time.

Nothing here may import zoo's loader or kernels, so that no bug can be on both sides.
"""

from zoo_core.reference.activations import Reference, Selection, StageReference
from zoo_core.reference.decoder import pre_norm_reference
from zoo_core.reference.experts import stream_experts, stream_fused_experts
from zoo_core.reference.quantized import through_int8
from zoo_core.reference.selections import SelectionLog
from zoo_core.reference.stored import StoredTensors
from zoo_core.reference.streaming import streamed_model

__all__ = [
    "Reference",
    "Selection",
    "SelectionLog",
    "StageReference",
    "StoredTensors",
    "pre_norm_reference",
    "stream_experts",
    "stream_fused_experts",
    "streamed_model",
    "through_int8",
]
