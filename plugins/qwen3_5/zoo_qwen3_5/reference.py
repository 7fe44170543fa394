"""transformers' text-only Qwen3.5, from a checkpoint in either layout."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from zoo_core.reference import (
    Reference,
    SelectionLog,
    StoredTensors,
    pre_norm_reference,
    stream_experts,
    streamed_model,
)

_NEVER_INT8 = ("in_proj_a", "in_proj_b", "shared_expert_gate")
_ENDS = ("model.embed_tokens.weight", "lm_head.weight")


def reference(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    int8: bool,
    next_tokens: Sequence[Sequence[int]] | None = None,
) -> Reference:
    tensors = _text_model(folder, _text_name)
    main = _run(tensors, layers, sequences, int8)
    if next_tokens is None:
        return main

    def norm(x: Tensor, name: str) -> Tensor:
        eps = tensors.config.get("rms_norm_eps", 1e-6)
        return functional.rms_norm(x, x.shape[-1:], 1 + tensors[f"{name}.weight"], eps)

    table = _ENDS[0] if _ENDS[0] in tensors else _ENDS[1]  # a tied one may be stored as the head
    embedded = tensors.stored(table)[list(chain(*next_tokens))].float()
    hidden = norm(main.final_stream, "model.norm")
    both = norm(embedded, "mtp.pre_fc_norm_embedding"), norm(hidden, "mtp.pre_fc_norm_hidden")
    joined = torch.cat(both, dim=-1) @ tensors["mtp.fc.weight"].T
    # The MTP layer, with the model's embedding and head, is a whole model of one layer.
    draft = _text_model(folder, _draft_name)
    draft.config |= {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    return replace(main, draft=_run(draft, 1, next_tokens, int8, joined))


def _text_name(name: str) -> str:
    return name.replace("model.language_model.", "model.")


def _draft_name(name: str) -> str | None:
    if name.startswith("mtp."):
        return name.replace("mtp.", "model.", 1)
    return _text_name(name) if _text_name(name) in _ENDS else None


def _text_model(folder: Path, rename: Callable[[str], str | None]) -> StoredTensors:
    tensors = StoredTensors(folder, rename)
    if text := tensors.config.get("text_config"):
        shared = {"tie_word_embeddings", "quantization_config"} & tensors.config.keys()
        outer = {key: tensors.config[key] for key in shared}
        model_type = tensors.config["model_type"].removesuffix("_text") + "_text"
        tensors.config = {**outer, **text, "model_type": model_type}
    return tensors


def _run(
    tensors: StoredTensors,
    layers: int,
    sequences: Sequence[Sequence[int]],
    int8: bool,
    inputs: Tensor | None = None,
) -> Reference:
    model, log = streamed_model(tensors, layers, int8, _NEVER_INT8), SelectionLog()
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.register_forward_pre_hook(_token_by_token, with_kwargs=True)
        if hasattr(layer.mlp, "experts"):
            stream_experts(layer.mlp.experts, tensors, f"model.layers.{number}.mlp.experts", int8)
            log.watch_softmax_router(number, layer.mlp.gate)
    return pre_norm_reference(model, sequences, log, inputs=inputs)


def _token_by_token(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Under strong decay, the running sums over transformers' chunks of 64 are off by 1e-3.

    Its BF16 run keeps them, since that would otherwise round the state at every token.
    """
    return args, kwargs if torch.is_autocast_enabled("cpu") else kwargs | {"chunk_size": 1}
