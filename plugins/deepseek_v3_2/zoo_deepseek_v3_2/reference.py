"""transformers' DeepSeek V3 and V3.2, with their discrete choices and the scores behind them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import CONFIG_MAPPING
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb

from zoo_core.reference import (
    Reference,
    SelectionLog,
    StoredTensors,
    pre_norm_reference,
    stream_experts,
    streamed_model,
)

_NEVER_INT8 = ("indexer", "kv_b_proj")
_ABSORBED = ("kv_b_proj",)  # zoo never forms its inputs, so it cannot round them
_ONE_LAYER_OF_EXPERTS = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "mlp_layer_types": ["sparse"],
    "layer_types": None,
}


def _watch_layer(layer: Any, number: int, log: SelectionLog) -> None:
    if hasattr(layer.mlp, "gate"):
        watch_router(layer.mlp.gate, number, log)
    if hasattr(layer.self_attn, "indexer"):
        watch_indexer(layer.self_attn.indexer, number, log, apply_rotary_pos_emb)


def reference(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
    watch: Callable[[Any, int, SelectionLog], None] = _watch_layer,
    **draft_settings: Any,
) -> Reference:
    """`watch` logs a layer's choices. `draft_settings` change the config for the MTP layer."""

    def run(
        stored: StoredTensors, depth: int, texts: Sequence[Sequence[int]], inputs: Tensor | None
    ) -> Reference:
        model = streamed_model(stored, depth, int8, _NEVER_INT8, dequantized=_ABSORBED)
        log = SelectionLog()
        for number, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "experts"):
                experts = f"model.layers.{number}.mlp.experts"
                stream_experts(layer.mlp.experts, stored, experts, int8)
            watch(layer, number, log)
        return pre_norm_reference(model, texts, log, inputs=inputs)

    def norm(x: Tensor, name: str) -> Tensor:
        eps = tensors.config.get("rms_norm_eps", CONFIG_MAPPING[model_type].rms_norm_eps)
        return functional.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], eps)

    tensors = StoredTensors(folder)
    model_type = tensors.config["model_type"]
    main = run(tensors, layers, sequences, None)
    if next_tokens is None:
        return main
    prefix = f"model.layers.{tensors.config['num_hidden_layers']}."
    # The MTP layer, with its embedding and head, is a whole model of one layer.
    settings = _ONE_LAYER_OF_EXPERTS | draft_settings
    draft = StoredTensors(folder, _draft_names(prefix, tensors), **settings)
    embedded = draft.stored("model.embed_tokens.weight")[list(chain(*next_tokens))].float()
    hidden = norm(main.final_stream, "model.norm")
    both = torch.cat([norm(embedded, f"{prefix}enorm"), norm(hidden, f"{prefix}hnorm")], dim=-1)
    joined = both @ tensors[f"{prefix}eh_proj.weight"].T
    return replace(main, draft=run(draft, 1, next_tokens, joined))


def _draft_names(prefix: str, tensors: StoredTensors) -> Callable[[str], str | None]:
    """Where the MTP layer stores no embedding or head, it has the model's."""
    ends = {
        f"{prefix}embed_tokens.weight": "model.embed_tokens.weight",
        f"{prefix}shared_head.norm.weight": "model.norm.weight",
        f"{prefix}shared_head.head.weight": "lm_head.weight",
    }
    ends |= {shared: shared for own, shared in ends.items() if own not in tensors}

    def renamed(name: str) -> str | None:
        inside = name.replace(prefix, "model.layers.0.") if name.startswith(prefix) else None
        return ends.get(name, inside)

    return renamed


def watch_indexer(indexer: Any, layer: int, log: SelectionLog, rotate: Callable[..., Any]) -> None:
    """The indexer returns only its choice. The scores are worked out again from its modules."""

    def record(_: object, args: object, given: dict[str, Any], chosen: Tensor) -> None:
        x, (cos, sin) = given["hidden_states"], given["position_embeddings"]
        queries = indexer.wq_b(given["q_resid"]).unflatten(-1, (indexer.n_heads, -1))
        keys, dim = indexer.k_norm(indexer.wk(x))[:, :, None], indexer.qk_rope_head_dim
        queries[..., :dim], keys[..., :dim] = rotate(
            queries[..., :dim], keys[..., :dim], cos, sin, unsqueeze_dim=2
        )
        weights = indexer.weights_proj(x)[0] * (indexer.softmax_scale * indexer.n_heads**-0.5)
        scores = torch.zeros(x.shape[1], x.shape[1])
        for head in range(indexer.n_heads):
            scores.addcmul_((queries[0, :, head] @ keys[0, :, 0].T).relu_(), weights[:, [head]])
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        log.add_top_keys(layer, chosen[0, :, : len(scores)], scores.masked_fill(future, -torch.inf))

    indexer.register_forward_hook(record, with_kwargs=True)


def watch_router(router: Any, layer: int, log: SelectionLog, logs_groups: bool = True) -> None:
    """The router returns its logits and its experts. The scores between are worked out again."""

    def record(_: object, inputs: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        logits, _, experts = output
        scores = logits.sigmoid() + router.e_score_correction_bias
        by_group = scores.view(len(scores), router.num_group, -1)
        group_scores = by_group.topk(2).values.sum(-1)
        groups = group_scores.topk(router.topk_group, sorted=False).indices
        kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, groups, True)
        allowed = by_group.masked_fill(~kept[..., None], -torch.inf).flatten(1)
        if logs_groups:
            log.add(layer, "mlp", "groups", groups, group_scores)
        log.add(layer, "mlp", "experts", experts, allowed)

    router.register_forward_hook(record, prepend=True)  # while its bias is still loaded
