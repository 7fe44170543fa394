"""transformers' DeepSeek V3.2, with its discrete choices and the scores behind them."""

from collections.abc import Sequence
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


def reference(folder: Path, sequences: Sequence[Sequence[int]], layers: int) -> Reference:
    tensors, log = StoredTensors(folder), SelectionLog()
    model = streamed_model(tensors, layers)
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            stream_experts(layer.mlp.experts, tensors, f"model.layers.{number}.mlp.experts")
            _watch_router(layer.mlp.gate, number, log)
    with log.watching_top_k(modeling, [layer.self_attn.indexer for layer in model.model.layers]):
        return pre_norm_reference(model, sequences, log)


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
