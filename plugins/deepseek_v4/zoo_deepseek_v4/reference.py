"""transformers' DeepSeek V4, and an MTP layer composed from its modules."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from zoo_core.reference import (
    Reference,
    SelectionLog,
    StoredTensors,
    pre_norm_reference,
    stream_experts,
    streamed_model,
)

_NEVER_INT8 = ("compressor", "o_a_proj")
# ModelSlim stores these for the MTP layer, since its rotation makes them differ from the model's.
_OWN_ENDS = {
    "mtp.0.emb.tok_emb.weight": "model.embed_tokens.weight",
    "mtp.0.head.weight": "lm_head.weight",
}
# From a stored name, published or saved, to transformers' module; applied in order.
_RENAMES = [
    (r"^model\.", ""),
    (r"^embed\.", "embed_tokens."),
    (r"^hc_head_", "hc_head.hc_"),
    (r"\.hc_(attn|ffn)_", r".\1_hc."),
    (r"\.attn_norm\.", ".input_layernorm."),
    (r"\.ffn_norm\.", ".post_attention_layernorm."),
    (r"\.indexer\.compressor\.", ".indexer."),
    (r"\.attn\.indexer\.", ".attn.compressor.indexer."),
    (r"(?<!scorer)\.weights_proj\.", ".scorer.weights_proj."),
    (r"\.w([qo]_[ab]|kv|gate)\.", r".\1_proj."),
    (r"\.(attn|compressor|indexer)\.norm\.", r".\1.kv_norm."),
    (r"\.q_norm\.", ".q_a_norm."),
    (r"\.ape$", ".position_bias"),
    (r"\.attn_sink$", ".sinks"),
    (r"\.gate\.bias$", ".gate.e_score_correction_bias"),
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"^", "model."),
    (r"^model\.(lm_)?head\.", "lm_head."),
]


def _module_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def _draft_name(own_ends: Collection[str], name: str) -> str | None:
    """The MTP layer, with its own final mix and norm, as a whole model of one layer."""
    if name in _OWN_ENDS:
        return _OWN_ENDS[name]
    leaf = name.removeprefix("mtp.0.")
    if leaf != name:
        return _module_name(leaf if leaf.startswith(("hc_head", "norm.")) else f"layers.0.{leaf}")
    shared = _module_name(name)
    return shared if shared in _OWN_ENDS.values() and shared not in own_ends else None


def reference(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> Reference:
    tensors = StoredTensors(folder, _module_name)
    main = _run(tensors, layers, sequences, int8)
    if next_tokens is None:
        return main
    kinds: dict[str, Any] = {"layer_types": ["sliding_attention"], "mlp_layer_types": ["moe"]}
    own_ends = [end for name, end in _OWN_ENDS.items() if _module_name(name) in tensors]
    draft = StoredTensors(folder, partial(_draft_name, own_ends), num_hidden_layers=1, **kinds)

    def projected(x: Tensor, side: str) -> Tensor:
        norm = modeling.DeepseekV4RMSNorm(x.shape[-1], draft.config.get("rms_norm_eps", 1e-6))
        norm.load_state_dict({"weight": draft[f"model.layers.0.{side}norm.weight"]})
        normed: Tensor = norm(x).detach()
        return normed @ draft[f"model.layers.0.{side}_proj.weight"].T

    embedded = draft.stored("model.embed_tokens.weight")[list(chain(*next_tokens))].float()
    streams = main.final_stream.view(len(embedded), -1, embedded.shape[1])
    joined = projected(streams, "h") + projected(embedded, "e")[:, None]
    return replace(main, draft=_run(draft, 1, next_tokens, int8, joined))


def _run(
    tensors: StoredTensors,
    layers: int,
    sequences: Sequence[Sequence[int]],
    int8: bool,
    inputs: Tensor | None = None,
) -> Reference:
    model, log = streamed_model(tensors, layers, int8, _NEVER_INT8), SelectionLog()
    for number, layer in enumerate(model.model.layers):
        stream_experts(layer.mlp.experts, tensors, f"model.layers.{number}.mlp.experts", int8)
        if not layer.mlp.is_hash:
            _watch_router(layer.mlp.gate, number, log)
        if (compressor := layer.self_attn.compressor) and compressor.indexer:
            _watch_indexer(compressor.indexer, number, log)
    return pre_norm_reference(model, sequences, log, inputs=inputs, mixer="ffn_hc")


def _watch_indexer(indexer: Any, layer: int, log: SelectionLog) -> None:
    """Its scorer scores every entry, and a token may choose those whose group has ended."""
    scored: list[Tensor] = []

    def record(_: object, inputs: object, chosen: Tensor) -> None:
        scores = scored.pop()
        ended = torch.arange(1, len(scores) + 1)[:, None] // indexer.compress_rate
        future = torch.arange(scores.shape[1]) >= ended
        log.add_top_keys(layer, chosen[0], scores.masked_fill(future, -torch.inf))

    indexer.scorer.register_forward_hook(lambda _, inputs, scores: scored.append(scores[0]))
    indexer.register_forward_hook(record)


def _watch_router(router: Any, layer: int, log: SelectionLog) -> None:
    def record(_: object, inputs: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        logits, _, experts = output
        scores = router.score_fn(logits) + router.e_score_correction_bias
        log.add(layer, "mlp", "experts", experts, scores)

    router.register_forward_hook(record, prepend=True)  # while its bias is still loaded
