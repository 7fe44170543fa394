"""The reference of a decoder whose layers are an attention and an MLP, each after a norm."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_core import progress
from zoo_core.reference.activations import Reference, StageReference
from zoo_core.reference.selections import SelectionLog


def pre_norm_reference(
    model: Any, sequences: Sequence[Sequence[int]], selections: SelectionLog | None = None
) -> Reference:
    """Run each sequence alone and uncached, recording the stream between the stages."""
    seen: dict[object, list[Tensor]] = defaultdict(list)
    layers = model.base_model.layers

    def keep_input(module: Any) -> None:
        module.register_forward_pre_hook(lambda _, inputs: seen[module].append(inputs[0][0]))

    def keep_output(module: Any) -> None:
        module.register_forward_hook(lambda _, inputs, output: seen[module].append(output[0]))

    keep_input(layers[0].input_layernorm)
    for layer in layers:
        keep_input(layer.post_attention_layernorm)
        keep_output(layer)
    logits = []
    with torch.no_grad():
        for number, tokens in enumerate(sequences, start=1):
            progress.status(f"Running transformers: sequence {number} of {len(sequences)}")
            logits.append(model(torch.tensor([tokens]), use_cache=False).logits[0])
    log = selections or SelectionLog()
    stages = [
        {
            name: StageReference(output=torch.cat(seen.pop(end)), selections=log.of(number, name))
            for name, end in (("attention", layer.post_attention_layernorm), ("mlp", layer))
        }
        for number, layer in enumerate(layers)
    ]
    embedding = torch.cat(seen[layers[0].input_layernorm])
    return Reference(embedding=embedding, layers=stages, logits=torch.cat(logits))
