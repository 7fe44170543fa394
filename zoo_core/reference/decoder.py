"""The reference of a decoder whose layers are an attention and an MLP, each after a norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_core.host import progress
from zoo_core.reference.activations import OnDemand, Reference, StageReference
from zoo_core.reference.selections import SelectionLog
from zoo_core.reference.spill import Spill


def pre_norm_reference(
    model: Any,
    sequences: Sequence[Sequence[int]],
    selections: SelectionLog | None = None,
    *,
    inputs: Tensor | None = None,
    mixer: str | None = None,
) -> Reference:
    """Run each sequence alone and uncached, recording the stream between the stages.

    `inputs` replaces the embedding's rows. Where the residual is more than a sum, `mixer` names
    the layer's module that first sees the stream after attention.
    """
    seen = Spill()
    layers, log = model.base_model.layers, selections or SelectionLog()

    def keep(key: object, batch: Tensor | tuple[Tensor, ...]) -> None:
        seen.append(key, (batch[0] if isinstance(batch, tuple) else batch)[0].flatten(1))

    def watch(number: int, layer: Any) -> None:
        midway = getattr(layer, mixer or "post_attention_layernorm")
        midway.register_forward_pre_hook(lambda _, x: keep((number, "attention"), x))
        layer.register_forward_hook(lambda _, x, y: keep((number, "mlp"), y))
        if mixer:
            layer.self_attn.register_forward_hook(lambda _, x, y: keep((number, "+attention"), y))
            layer.mlp.register_forward_hook(lambda _, x, y: keep((number, "+mlp"), y))

    def stages(number: int) -> dict[str, StageReference]:
        return {
            name: StageReference(
                output=seen.read((number, name)),
                added=seen.read((number, f"+{name}")) if mixer else None,
                selections=log.of(number, name),
            )
            for name in ("attention", "mlp")
        }

    if inputs is not None:
        pieces = iter(torch.split(inputs, [len(tokens) for tokens in sequences]))
        layers[0].register_forward_pre_hook(lambda _, x: (next(pieces).view_as(x[0]), *x[1:]))
    layers[0].register_forward_pre_hook(lambda _, x: keep("embedding", x))
    for number, layer in enumerate(layers):
        watch(number, layer)
    logits = []
    with torch.no_grad():
        for number, tokens in enumerate(sequences, start=1):
            progress.status(f"Running transformers: sequence {number} of {len(sequences)}")
            logits.append(model(torch.tensor([tokens]), use_cache=False).logits[0])
    return Reference(
        embedding=seen.read("embedding"),
        layers=OnDemand(len(layers), stages),
        logits=torch.cat(logits),
    )
