"""transformers' text-only Qwen3.5, from a checkpoint in either layout."""

from collections.abc import Sequence
from pathlib import Path

from zoo_core.reference import Reference, StoredTensors, pre_norm_reference, streamed_model

_NEVER_INT8 = ("in_proj_a", "in_proj_b")


def reference(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> Reference:
    tensors = StoredTensors(folder, lambda name: name.replace("model.language_model.", "model."))
    if text := tensors.config.get("text_config"):
        shared = {"tie_word_embeddings", "quantization_config"} & tensors.config.keys()
        outer = {key: tensors.config[key] for key in shared}
        tensors.config = {**outer, **text, "model_type": "qwen3_5_text"}
    return pre_norm_reference(streamed_model(tensors, layers, int8, _NEVER_INT8), sequences)
