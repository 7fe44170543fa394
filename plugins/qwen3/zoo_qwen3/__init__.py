"""Qwen3's hooks. `zoo list` imports this, so torch and pypto are imported only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo_core import Family, ModelHooks, hookimpl
from zoo_qwen3.published import MODELS

if TYPE_CHECKING:
    from collections.abc import Sequence
    from pathlib import Path

    from zoo_core.plugin import Reference

_model = ModelHooks("zoo_qwen3.model:decoder")
checkpoint_layout = _model.checkpoint_layout
build_kernels = _model.build_kernels
load_weights = _model.load_weights
runner_for = _model.runner_for


@hookimpl
def list_models() -> Family:
    return Family(model_types=["qwen3"], models=MODELS, supports=["w8a8", "tensor-parallel"])


@hookimpl
def reference_forward(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> Reference:
    from zoo_core.reference import StoredTensors, pre_norm_reference, streamed_model

    return pre_norm_reference(streamed_model(StoredTensors(folder), layers, int8), sequences)
