"""The config.json of DeepSeek V3, and of V3.2, which adds an indexer."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, ClassVar, Literal, Self

import pydantic

from zoo_core.ops.routing import Routing
from zoo_core.plugin import Count, DecoderConfig, Rope, Size

_LARGEST_TOP_K = 4096  # PyPTO's topk needs k within one tile


class DeepseekConfig(DecoderConfig, frozen=True):
    """The keys of latent attention and of the experts."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 129280,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "n_routed_experts": 256,
        "num_experts_per_tok": 8,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "max_position_embeddings": 163840,
    }

    intermediate_size: Size
    num_attention_heads: Count
    q_lora_rank: Size | None
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: Size
    v_head_dim: Size
    moe_intermediate_size: Size
    n_routed_experts: Count
    num_experts_per_tok: Size
    n_shared_experts: Size = 1
    n_group: Size = 8
    topk_group: Size = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: pydantic.FiniteFloat = 2.5
    first_k_dense_replace: pydantic.NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    num_nextn_predict_layers: pydantic.NonNegativeInt = 0
    scoring_func: Literal["sigmoid"] = "sigmoid"
    moe_layer_freq: Literal[1] = 1
    attention_bias: bool = False

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers has two more names for the number of experts."""
        count = config.get("num_experts") or config.get("num_local_experts")
        return {**config, "n_routed_experts": count} if count else config

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> Self:
        experts, groups = self.n_routed_experts, self.n_group
        if experts % groups or experts < 2 * groups:
            raise ValueError(
                f"n_routed_experts ({experts}) must fill n_group ({groups}) groups of two or more"
            )
        if self.topk_group > groups or self.num_experts_per_tok > self.topk_group * self.group_size:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) cannot be chosen from "
                f"topk_group ({self.topk_group}) of {groups} groups of {self.group_size}"
            )
        if self.qk_rope_head_dim % 2:
            raise ValueError(f"qk_rope_head_dim ({self.qk_rope_head_dim}) must be even")
        if self.mlp_layer_types is not None and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError(f"mlp_layer_types must have {self.num_hidden_layers} entries")
        return self

    @property
    def group_size(self) -> int:
        return self.n_routed_experts // self.n_group

    @property
    def routing(self) -> Routing:
        return Routing(**{field.name: getattr(self, field.name) for field in fields(Routing)})

    def is_dense(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return layer < self.first_k_dense_replace
        return self.mlp_layer_types[layer] == "dense"

    @property
    def rope(self) -> Rope:
        return Rope(self.qk_rope_head_dim, self.rope_parameters)

    @property
    def softmax_scale(self) -> float:
        """YaRN's gain applies to the whole of each score, not just its rotated part."""
        rope = self.rope_parameters
        stretched = rope.rope_type != "default" and rope.mscale_all_dim
        gain = rope.yarn_gain(rope.mscale_all_dim or 0.0) if stretched else 1.0
        return float(gain**2 * (self.qk_nope_head_dim + self.qk_rope_head_dim) ** -0.5)


class DeepseekV3Config(DeepseekConfig, frozen=True):
    defaults: ClassVar[Mapping[str, Any]] = {
        **DeepseekConfig.defaults,
        "max_position_embeddings": 4096,
    }

    rope_interleave: bool = True
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    mlp_layer_types: None = None  # transformers would not follow it


class DeepseekV32Config(DeepseekConfig, frozen=True):
    q_lora_rank: Size
    index_n_heads: Size = 64
    index_head_dim: Size = 128
    index_topk: int = pydantic.Field(2048, gt=0, le=_LARGEST_TOP_K, strict=True)

    @pydantic.model_validator(mode="after")
    def _check_indexer(self) -> Self:
        if self.qk_rope_head_dim > self.index_head_dim:
            raise ValueError(
                f"qk_rope_head_dim ({self.qk_rope_head_dim}) must be "
                f"at most index_head_dim ({self.index_head_dim})"
            )
        return self
