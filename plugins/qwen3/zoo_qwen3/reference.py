"""transformers' Qwen3, which the kernels are compared with."""

from collections.abc import Sequence
from pathlib import Path

from zoo_core.reference import (
    Reference,
    SelectionLog,
    StoredTensors,
    pre_norm_reference,
    stream_experts,
    streamed_model,
)


def reference(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> Reference:
    tensors = StoredTensors(folder)
    model, log = streamed_model(tensors, layers, int8), SelectionLog()
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            stream_experts(layer.mlp.experts, tensors, f"model.layers.{number}.mlp.experts", int8)
            log.watch_softmax_router(number, layer.mlp.gate)
    return pre_norm_reference(model, sequences, log)
