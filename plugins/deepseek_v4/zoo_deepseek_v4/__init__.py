"""DeepSeek V4's hooks. `zoo list` imports this, so torch and pypto are imported only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo_core import Family, ModelHooks, hookimpl
from zoo_deepseek_v4.published import CHAT_TEMPLATE, MODELS

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from zoo_core.plugin import Reference

_model = ModelHooks("zoo_deepseek_v4.model:DeepseekV4")
checkpoint_layout = _model.checkpoint_layout
build_kernels = _model.build_kernels
load_weights = _model.load_weights
runner_for = _model.runner_for


@hookimpl
def list_models() -> Family:
    return Family(
        model_types=["deepseek_v4"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_template=CHAT_TEMPLATE,
    )


@hookimpl
def reference_forward(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> Reference:
    from zoo_deepseek_v4.reference import reference

    return reference(folder, sequences, layers, next_tokens, int8)
