"""The conformance kit, for a plugin's own tests. It needs pytest: `zoo-core[testing]`."""

from zoo_core.testing.checkpoints import synthetic_checkpoint
from zoo_core.testing.conformance import Conformance

__all__ = ["Conformance", "synthetic_checkpoint"]
