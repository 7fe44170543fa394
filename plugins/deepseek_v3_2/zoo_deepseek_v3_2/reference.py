"""transformers' DeepSeek V3.2, with its discrete choices and the scores behind them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as modeling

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


def reference(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> Reference:
    tensors = StoredTensors(folder)
    main = _run(tensors, layers, sequences, int8)
    if next_tokens is None:
        return main
    prefix = f"model.layers.{tensors.config['num_hidden_layers']}."
    # The MTP layer, with its embedding and head, is a whole model of one layer.
    draft = StoredTensors(
        folder,
        partial(_draft_name, prefix),
        num_hidden_layers=1,
        mlp_layer_types=["sparse"],
        layer_types=None,
    )

    def norm(x: Tensor, name: str) -> Tensor:
        module = modeling.DeepseekV32RMSNorm(x.shape[-1], tensors.config.get("rms_norm_eps", 1e-6))
        module.load_state_dict({"weight": tensors[f"{name}.weight"]})
        return torch.as_tensor(module(x)).detach()

    embedded = tensors.stored(f"{prefix}embed_tokens.weight")[list(chain(*next_tokens))].float()
    hidden = norm(main.final_stream, "model.norm")
    both = torch.cat([norm(embedded, f"{prefix}enorm"), norm(hidden, f"{prefix}hnorm")], dim=-1)
    joined = both @ tensors[f"{prefix}eh_proj.weight"].T
    return replace(main, draft=_run(draft, 1, next_tokens, int8, joined))


def _draft_name(prefix: str, name: str) -> str | None:
    ends = {
        "embed_tokens.weight": "model.embed_tokens.weight",
        "shared_head.norm.weight": "model.norm.weight",
        "shared_head.head.weight": "lm_head.weight",
    }
    leaf = name.removeprefix(prefix)
    return ends.get(leaf, f"model.layers.0.{leaf}") if name.startswith(prefix) else None


def _run(
    tensors: StoredTensors,
    layers: int,
    sequences: Sequence[Sequence[int]],
    int8: bool,
    inputs: Tensor | None = None,
) -> Reference:
    model = streamed_model(tensors, layers, int8, _NEVER_INT8, dequantized=_ABSORBED)
    log = SelectionLog()
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            stream_experts(layer.mlp.experts, tensors, f"model.layers.{number}.mlp.experts", int8)
            _watch_router(layer.mlp.gate, number, log)
        _watch_indexer(layer.self_attn.indexer, number, log)
    return pre_norm_reference(model, sequences, log, inputs=inputs)


def _watch_indexer(indexer: Any, layer: int, log: SelectionLog) -> None:
    """The indexer returns only its choice. The scores are worked out again from its modules."""

    def record(_: object, args: object, given: dict[str, Any], chosen: Tensor) -> None:
        x, (cos, sin) = given["hidden_states"], given["position_embeddings"]
        queries = indexer.wq_b(given["q_resid"]).unflatten(-1, (indexer.n_heads, -1))
        keys, dim = indexer.k_norm(indexer.wk(x))[:, :, None], indexer.qk_rope_head_dim
        queries[..., :dim], keys[..., :dim] = modeling.apply_rotary_pos_emb(
            queries[..., :dim], keys[..., :dim], cos, sin, unsqueeze_dim=2
        )
        weights = indexer.weights_proj(x)[0] * (indexer.softmax_scale * indexer.n_heads**-0.5)
        scores = torch.zeros(x.shape[1], x.shape[1])
        for head in range(indexer.n_heads):
            scores.addcmul_((queries[0, :, head] @ keys[0, :, 0].T).relu_(), weights[:, [head]])
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        log.add_top_keys(layer, chosen[0, :, : len(scores)], scores.masked_fill(future, -torch.inf))

    indexer.register_forward_hook(record, with_kwargs=True)


def _watch_router(router: Any, layer: int, log: SelectionLog) -> None:
    """The router returns its logits and its experts. The scores between are worked out again."""

    def record(_: object, inputs: object, output: tuple[Tensor, Tensor, Tensor]) -> None:
        logits, _, experts = output
        scores = logits.sigmoid() + router.e_score_correction_bias
        by_group = scores.view(len(scores), router.num_group, -1)
        group_scores = by_group.topk(2).values.sum(-1)
        groups = group_scores.topk(router.topk_group, sorted=False).indices
        kept = torch.zeros_like(group_scores, dtype=torch.bool).scatter(1, groups, True)
        allowed = by_group.masked_fill(~kept[..., None], -torch.inf).flatten(1)
        log.add(layer, "mlp", "groups", groups, group_scores)
        log.add(layer, "mlp", "experts", experts, allowed)

    router.register_forward_hook(record, prepend=True)  # while its bias is still loaded
