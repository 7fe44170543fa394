"""GLM-5's config.json. The defaults are transformers'."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic

from zoo_core.ops.routing import Routing
from zoo_deepseek_v3_2.config import DeepseekV32Config

IndexerType = Literal["full", "shared"]
Pattern = Annotated[str, pydantic.Field(pattern="^[FS]+$")]


class GlmConfig(DeepseekV32Config, frozen=True):
    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekV32Config.defaults,
        "vocab_size": 154880,
        "hidden_size": 6144,
        "intermediate_size": 12288,
        "num_hidden_layers": 78,
        "num_attention_heads": 64,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "index_n_heads": 32,
        "n_group": 1,
        "topk_group": 1,
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
    }

    rope_interleave: Literal[True] = True
    indexer_rope_interleave: Literal[True] = True
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    # Three ways to say which layers have an indexer. The first that is set decides.
    indexer_types: tuple[IndexerType, ...] | None = None
    index_topk_pattern: Pattern | tuple[IndexerType, ...] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2

    @pydantic.model_validator(mode="after")
    def _check_sharing(self) -> Self:
        listed, count = self.indexer_types or self.index_topk_pattern, self.num_hidden_layers
        if listed and len(listed) < count:
            key = "indexer_types" if self.indexer_types else "index_topk_pattern"
            raise ValueError(f"{key} has {len(listed)} entries, but there are {count} layers")
        if not self.has_indexer(0):
            raise ValueError("layer 0 shares an indexer's choice, but no layer comes before it")
        return self

    def has_indexer(self, layer: int) -> bool:
        """A layer with none attends to the positions that the latest indexer selected."""
        if listed := self.indexer_types or self.index_topk_pattern:
            return listed[layer] in ("full", "F")
        since = max(layer - self.index_skip_topk_offset + 1, 0)
        return since % max(self.index_topk_freq, 1) == 0

    @property
    def routing(self) -> Routing:
        """One group leaves nothing to choose."""
        return replace(super().routing, topk_group=self.topk_group if self.n_group > 1 else None)
