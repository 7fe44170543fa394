"""Llama's config.json."""

from typing import Literal

from zoo_core.plugin import GroupedQueryConfig


class LlamaConfig(GroupedQueryConfig, frozen=True):
    mlp_bias: Literal[False] = False
