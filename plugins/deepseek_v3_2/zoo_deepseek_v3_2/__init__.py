"""DeepSeek V3, R1 and V3.2 for zoo. The entry point names this package, which exports the hooks."""

from zoo_deepseek_v3_2.hooks import (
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
