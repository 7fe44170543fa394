"""transformers' text-only Qwen3.5, from a checkpoint in either layout."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from zoo_core.reference import (
    Reference,
    SelectionLog,
    StoredTensors,
    pre_norm_reference,
    stream_experts,
    streamed_model,
)

_NEVER_INT8 = ("in_proj_a", "in_proj_b", "shared_expert_gate")


def reference(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> Reference:
    tensors = StoredTensors(folder, lambda name: name.replace("model.language_model.", "model."))
    if text := tensors.config.get("text_config"):
        shared = {"tie_word_embeddings", "quantization_config"} & tensors.config.keys()
        outer = {key: tensors.config[key] for key in shared}
        model_type = tensors.config["model_type"].removesuffix("_text") + "_text"
        tensors.config = {**outer, **text, "model_type": model_type}
    model, log = streamed_model(tensors, layers, int8, _NEVER_INT8), SelectionLog()
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.register_forward_pre_hook(_token_by_token, with_kwargs=True)
        if hasattr(layer.mlp, "experts"):
            stream_experts(layer.mlp.experts, tensors, f"model.layers.{number}.mlp.experts", int8)
            log.watch_softmax_router(number, layer.mlp.gate)
    return pre_norm_reference(model, sequences, log)


def _token_by_token(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Under strong decay, the running sums over transformers' chunks of 64 are off by 1e-3.

    Its BF16 run keeps them, since that would otherwise round the state at every token.
    """
    return args, kwargs if torch.is_autocast_enabled("cpu") else kwargs | {"chunk_size": 1}
