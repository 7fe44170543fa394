"""Qwen3's hooks. `zoo list` imports this, so torch and pypto are imported only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo_core import Family, hookimpl
from zoo_qwen3.published import MODELS

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path

    from zoo_core import plugin
    from zoo_core.ops import Decoder


def _decoder(spec: plugin.Spec) -> Decoder:
    from zoo_qwen3.model import decoder

    return decoder(spec)


@hookimpl
def list_models() -> Family:
    return Family(model_types=["qwen3"], models=MODELS, supports=["w8a8", "tensor-parallel"])


@hookimpl
def checkpoint_layout(spec: plugin.Spec) -> plugin.Layout:
    return _decoder(spec).layout()


@hookimpl
def build_kernels(spec: plugin.Spec) -> Mapping[str, plugin.Kernel]:
    return _decoder(spec).kernels()


@hookimpl
def load_weights(
    spec: plugin.Spec, checkpoint: plugin.Checkpoint, part: plugin.Part
) -> plugin.Tensors:
    return _decoder(spec).weights(checkpoint, part)


@hookimpl
def runner_for(spec: plugin.Spec, launch: plugin.Launcher) -> plugin.Runner:
    return _decoder(spec).runner(launch)


@hookimpl
def reference_forward(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> plugin.Reference:
    from zoo_core.reference import StoredTensors, pre_norm_reference, streamed_model

    return pre_norm_reference(streamed_model(StoredTensors(folder), layers, int8), sequences)
