"""transformers' GLM-5, which runs as DeepSeek V3.2 does but for its indexers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import apply_rotary_pos_emb_interleave

from zoo_core.reference import Reference, SelectionLog
from zoo_deepseek_v3_2 import reference as deepseek


def reference(
    folder: Path,
    sequences: Sequence[Sequence[int]],
    layers: int,
    next_tokens: Sequence[Sequence[int]] | None,
    int8: bool,
) -> Reference:
    return deepseek.reference(
        folder, sequences, layers, next_tokens, int8, _watch, indexer_types=["full"]
    )


def _watch(layer: Any, number: int, log: SelectionLog) -> None:
    def received(_: object, args: object, given: dict[str, Any]) -> None:
        # A row with fewer positions than the top-k ends in -1, which a gather cannot take.
        log.add_received(number, "attention", "keys", given["prev_topk_indices"][0].clamp(min=0))

    if router := getattr(layer.mlp, "gate", None):
        deepseek.watch_router(router, number, log, logs_groups=router.num_group > 1)
    if indexer := layer.self_attn.indexer:
        deepseek.watch_indexer(indexer, number, log, apply_rotary_pos_emb_interleave)
    else:
        layer.self_attn.register_forward_pre_hook(received, with_kwargs=True)
