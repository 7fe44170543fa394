"""The whole plugin contract.

A plugin is a module that an entry point in the group "zoo" names. It has a `@zoo_core.hookimpl`
function for each hook below, which may leave out arguments that it does not need. As a shortcut,
its `hooks` may be a `zoo_core.FamilyHooks`, which answers them all. All but `list_models` are
called only on the plugin that owns the model.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path

    from zoo_core.discovery.catalog import Family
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

REQUIRED = frozenset(
    {
        "list_models",
        "checkpoint_layout",
        "build_kernels",
        "load_weights",
        "reference_forward",
        "runner_for",
    }
)
"""Any hook that is added later is optional, so that it breaks no plugin."""

hookimpl = pluggy.HookimplMarker("zoo")
"""Marks a function of a plugin as its answer to the hook of that name."""
_hookspec = pluggy.HookspecMarker("zoo")(firstresult=True)


@_hookspec
def list_models() -> Family:
    """The named models, and the `model_type`s served. Must import neither torch nor pypto."""


@_hookspec
def checkpoint_layout(spec: Spec) -> Layout:
    """Every tensor that a checkpoint of this config stores, by name.

    A checkpoint is held to it before any work starts, and synthetic weights are drawn from it.
    """


@_hookspec
def build_kernels(spec: Spec) -> Mapping[str, Kernel]:
    """Named `@pypto.frontend.jit` kernels, specialised for the config and dtype."""


@_hookspec
def load_weights(spec: Spec, checkpoint: Checkpoint, part: Part) -> Tensors:
    """The tensors of one part in the kernels' layouts.

    A part is a layer's number, "embedding" or "head"; with MTP, also "draft" and "draft_head".
    """


@_hookspec
def reference_forward(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> Reference:
    """transformers' FP32 activations and logits, from the checkpoint's first `layers` layers.

    It reads the folder by its own route, and shares no code with the loader or the kernels.
    Given `next_tokens`, one for each token, it also runs the MTP layer. With `int8`, it rounds
    the same projections as the kernels do in W8A8.
    """


@_hookspec
def runner_for(spec: Spec, launch: Launcher) -> Runner:
    """The object that lays out the caches, and launches the kernels for one step of a batch."""
