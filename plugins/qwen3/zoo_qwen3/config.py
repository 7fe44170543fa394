"""Qwen3's config.json."""

from typing import Literal

from zoo_core.plugin import GroupedQueryConfig, Size


class Qwen3Config(GroupedQueryConfig, frozen=True):
    # transformers' defaults, which are not derived from the other sizes.
    head_dim: Size = 128
    num_key_value_heads: Size | None = 32
    # No published Qwen3 has a sliding window.
    use_sliding_window: Literal[False] = False
    layer_types: tuple[Literal["full_attention"], ...] | None = None
