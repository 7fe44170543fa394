"""The conformance kit, for a plugin's own tests. It needs pytest: `zoo-core[testing]`."""

from zoo_runner.testing.checkpoints import synthetic_checkpoint
from zoo_runner.testing.conformance import Conformance
from zoo_runner.testing.naive import assert_op_agrees, assert_ops_agree

__all__ = ["Conformance", "assert_op_agrees", "assert_ops_agree", "synthetic_checkpoint"]
