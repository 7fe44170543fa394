"""The plugin's hooks. `zoo list` imports this, so torch and pypto are imported only on use."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zoo_core import Family, hookimpl
from zoo_deepseek_v3_2.published import MODELS

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path

    from zoo_core.layers import Decoder
    from zoo_core.plugin import (
        Checkpoint,
        Kernel,
        Launcher,
        Layout,
        Part,
        Reference,
        Runner,
        Spec,
        Tensors,
    )


@hookimpl
def list_models() -> Family:
    return Family(
        model_types=["deepseek_v3", "deepseek_v32"],
        models=MODELS,
        supports=["w8a8", "tensor-parallel"],
        chat_format="zoo_deepseek_v3_2.chat:FORMAT",
    )


@hookimpl
def checkpoint_layout(spec: Spec) -> Layout:
    return _decoder(spec).layout()


@hookimpl
def build_kernels(spec: Spec) -> Mapping[str, Kernel]:
    return _decoder(spec).kernels()


@hookimpl
def load_weights(spec: Spec, checkpoint: Checkpoint, part: Part) -> Tensors:
    return _decoder(spec).weights(checkpoint, part)


@hookimpl
def runner_for(spec: Spec, launch: Launcher) -> Runner:
    return _decoder(spec).runner(launch)


@hookimpl
def reference_forward(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> Reference:
    from zoo_deepseek_v3_2.reference import reference

    return reference(folder, sequences, layers, next_tokens, int8)


def _decoder(spec: Spec) -> Decoder:
    from zoo_deepseek_v3_2.model import decoder

    return spec.built(decoder)
