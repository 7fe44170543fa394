"""The reference side of a validation: transformers in FP32, a module's weights at a time.

Nothing here may import zoo's loader or kernels, so that no bug can be on both sides.
"""

from zoo_core.reference.activations import Reference, StageReference
from zoo_core.reference.decoder import pre_norm_reference
from zoo_core.reference.streaming import StoredTensors, streamed_model

__all__ = ["Reference", "StageReference", "StoredTensors", "pre_norm_reference", "streamed_model"]
