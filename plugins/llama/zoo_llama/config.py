"""Llama's config.json."""

from collections.abc import Mapping
from typing import Any, ClassVar

from zoo_core.ops.activations import Activation
from zoo_core.plugin import GroupedQueryConfig


class LlamaConfig(GroupedQueryConfig, frozen=True):
    reads_attention_bias: ClassVar[bool] = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }

    hidden_act: Activation = "silu"  # type: ignore[assignment]
    mlp_bias: bool = False
