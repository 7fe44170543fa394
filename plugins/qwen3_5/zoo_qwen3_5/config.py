"""Qwen3.5's config.json, multimodal or text-only. The defaults are transformers'."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal

import pydantic

from zoo_core.plugin import Count, GroupedQueryConfig, Rope, Size

_END_OF_TEXT, _END_OF_TURN = 248044, 248046  # config.json names only the first
_LARGEST_HEAD = 256  # the widest that has been compiled


class Qwen35Config(GroupedQueryConfig, frozen=True):
    reads_attention_bias: ClassVar[bool] = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 248320,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "max_position_embeddings": 32768,
    }

    head_dim: Size = 256
    num_key_value_heads: Size | None = 4
    partial_rotary_factor: float = pydantic.Field(0.25, gt=0, le=1)
    attn_output_gate: Literal[True] = True
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: int = pydantic.Field(4, ge=2, le=16)
    linear_key_head_dim: int = pydantic.Field(128, gt=0, le=_LARGEST_HEAD, strict=True)
    linear_value_head_dim: int = pydantic.Field(128, gt=0, le=_LARGEST_HEAD, strict=True)
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    mtp_num_hidden_layers: pydantic.NonNegativeInt = 1  # vLLM's default: transformers has no MTP
    mtp_use_dedicated_embeddings: bool = False

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        if own := config.get("rope_by_layer_type", {}).get("full_attention"):
            config = {**config, "rope_parameters": own}
        rope = config["rope_parameters"]
        if isinstance(rope, Mapping) and "partial_rotary_factor" in rope:
            return {**config, "partial_rotary_factor": rope["partial_rotary_factor"]}
        return config

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> "Qwen35Config":
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError(
                f"linear_num_value_heads ({self.linear_num_value_heads}) is not divisible by "
                f"linear_num_key_heads ({self.linear_num_key_heads})"
            )
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        if self.rope.dim % 2 or not self.rope.dim:
            raise ValueError(
                f"partial_rotary_factor is {self.partial_rotary_factor}, which rotates "
                f"{self.rope.dim} dimensions, but RoPE needs an even number"
            )
        return self

    @property
    def rope(self) -> Rope:
        """For text, the three sections of mRoPE all rotate by the same position."""
        return Rope(int(self.head_size * self.partial_rotary_factor), self.rope_parameters)

    @property
    def end_tokens(self) -> Collection[int]:
        return _END_OF_TEXT, _END_OF_TURN

    def is_full(self, layer: int) -> bool:
        if self.layer_types is None:
            return (layer + 1) % self.full_attention_interval == 0
        return self.layer_types[layer] == "full_attention"


class Qwen35MoeConfig(Qwen35Config, frozen=True):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen35Config.defaults,
        "hidden_size": 2048,
        "num_hidden_layers": 40,
    }

    num_key_value_heads: Size | None = 2
    moe_intermediate_size: Size = 512
    shared_expert_intermediate_size: Size = 512
    num_experts: Count = 256
    num_experts_per_tok: Count = 8

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> "Qwen35MoeConfig":
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) is more than "
                f"num_experts ({self.num_experts})"
            )
        return self
