"""Sparse attention's choice of keys."""

from functools import lru_cache

import torch
from torch import Tensor

from zoo_core.layers.module import Module
from zoo_core.ops.selection import index_scores, keys_per_round, top_keys
from zoo_core.ops.tiles import round_up
from zoo_core.reference.selections import TOP_KEYS


@lru_cache(maxsize=8)
def _key_ids(width: int, device: torch.device) -> Tensor:
    return torch.arange(width, dtype=torch.float32)[None].to(device)


class TopKeys(Module):
    """A lightning indexer's last step: the `count` cached keys that score best for each token.

    `forward` takes queries [tokens, heads, dim], head weights [tokens, heads] and the paged cache,
    which has a key for every `tokens_per_key` tokens. It returns [tokens, padded_count(count)],
    and reports the choice as "keys".
    """

    def __init__(
        self, heads: int, dim: int, count: int, dtype: torch.dtype, tokens_per_key: int = 1
    ) -> None:
        self.count, self.tokens_per_key = count, tokens_per_key
        self.index_scores = index_scores(heads, dim, dtype, tokens_per_key)
        self.top_keys = top_keys(count, may_see_none=tokens_per_key > 1)

    def forward(self, queries: Tensor, head_weights: Tensor, key_cache: Tensor) -> Tensor:
        step, ratio = self.step, self.tokens_per_key
        visible = step.visible_keys(ratio)
        each = keys_per_round(self.count)
        width = step.derived(
            ("key width", ratio, each), lambda: round_up(max(step.context // ratio, 1), each)
        )
        scores = self.launch.blank([len(queries), width], torch.float32)
        by_head = queries.flatten(0, 1), head_weights.view(-1, 1)
        self.index_scores(*by_head, key_cache, step.block_table, visible, scores)
        lengths = step.derived(("key counts", ratio), lambda: visible[:, 1:].float())
        chosen = self.top_keys(scores, _key_ids(width, step.device), lengths.contiguous())
        self.launch.selected(TOP_KEYS, chosen)
        return chosen
