"""DeepSeek V4's hooks. `zoo list` imports this, so torch and pypto are imported only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo_core import Family, hookimpl
from zoo_deepseek_v4.published import CHAT_TEMPLATE, MODELS

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path

    from zoo_core import plugin
    from zoo_deepseek_v4.model import DeepseekV4


def _model(spec: plugin.Spec) -> DeepseekV4:
    from zoo_deepseek_v4.model import DeepseekV4

    return DeepseekV4(spec)


@hookimpl
def list_models() -> Family:
    return Family(
        model_types=["deepseek_v4"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_template=CHAT_TEMPLATE,
    )


@hookimpl
def checkpoint_layout(spec: plugin.Spec) -> plugin.Layout:
    return _model(spec).layout()


@hookimpl
def build_kernels(spec: plugin.Spec) -> Mapping[str, plugin.Kernel]:
    return _model(spec).kernels()


@hookimpl
def load_weights(
    spec: plugin.Spec, checkpoint: plugin.Checkpoint, part: plugin.Part
) -> plugin.Tensors:
    return _model(spec).weights(checkpoint, part)


@hookimpl
def runner_for(spec: plugin.Spec, launch: plugin.Launcher) -> plugin.Runner:
    return _model(spec).runner(launch)


@hookimpl
def reference_forward(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> plugin.Reference:
    from zoo_deepseek_v4.reference import reference

    return reference(folder, sequences, layers, next_tokens, int8)
