"""The conformance kit, for a plugin's own tests. It needs pytest: `zoo-core[testing]`."""

from zoo_runner.testing.checkpoints import model_info, synthetic_checkpoint
from zoo_runner.testing.conformance import Conformance
from zoo_runner.testing.naive import assert_op_agrees, assert_ops_agree
from zoo_runner.testing.planting import plant
from zoo_runner.testing.saved import (
    assert_agrees_with_transformers,
    edit_tensors,
    quantize_fp8,
    save_checkpoint,
)

__all__ = [
    "Conformance",
    "assert_agrees_with_transformers",
    "assert_op_agrees",
    "assert_ops_agree",
    "edit_tensors",
    "model_info",
    "plant",
    "quantize_fp8",
    "save_checkpoint",
    "synthetic_checkpoint",
]
