"""GLM-5 for zoo. The entry point names this package, so it exports the hooks."""

from zoo_glm.hooks import (
    build_kernels,
    checkpoint_layout,
    list_models,
    load_weights,
    reference_forward,
    runner_for,
)

__all__ = [
    "build_kernels",
    "checkpoint_layout",
    "list_models",
    "load_weights",
    "reference_forward",
    "runner_for",
]
