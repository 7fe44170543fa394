"""Qwen3's config.json, dense or with experts. The defaults are transformers'."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic

from zoo_core.ops.activations import Activation
from zoo_core.plugin import Count, GroupedQueryConfig, Size

LayerType = Literal["full_attention", "sliding_attention"]


class Qwen3Config(GroupedQueryConfig, frozen=True):
    reads_attention_bias: ClassVar[bool] = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 22016,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 32768,
    }

    hidden_act: Activation = "silu"  # type: ignore[assignment]
    head_dim: Size | None = 128
    num_key_value_heads: Size | None = 32
    use_sliding_window: bool = False
    sliding_window: pydantic.PositiveInt | None = 4096
    max_window_layers: int = 28
    layer_types: tuple[LayerType, ...] | None = None

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Where there are RoPE settings for the whole model, transformers reads only those."""
        rope = config["rope_parameters"]
        shared = isinstance(rope, Mapping) and "rope_type" in rope
        return {**config, "rope_by_layer_type": None} if shared else config

    @pydantic.model_validator(mode="after")
    def _check_layer_types(self) -> "Qwen3Config":
        if self.layer_types is not None and len(self.layer_types) < self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        if "sliding_attention" in (self.layer_types or ()) and not self._has_window:
            raise ValueError(
                "layer_types has sliding_attention, which needs use_sliding_window and "
                "sliding_window"
            )
        return self

    @property
    def _has_window(self) -> bool:
        return self.use_sliding_window and self.sliding_window is not None

    def layer_type(self, layer: int) -> LayerType:
        if self.layer_types is not None:
            return self.layer_types[layer]
        slides = self._has_window and layer >= self.max_window_layers
        return "sliding_attention" if slides else "full_attention"

    def window(self, layer_type: LayerType) -> int | None:
        """A window that no sequence can outgrow is left out."""
        window = self.sliding_window if layer_type == "sliding_attention" else None
        return window if window and window < self.context_limit else None

    def has_experts(self, layer: int) -> bool:
        return False


class Qwen3MoeConfig(Qwen3Config, frozen=True):
    defaults: ClassVar[Mapping[str, Any]] = {
        **Qwen3Config.defaults,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
    }

    hidden_act: Literal["silu"] = "silu"
    head_dim: Size | None = None
    num_key_value_heads: Size | None = 4
    moe_intermediate_size: Size = 768
    num_experts: int = pydantic.Field(128, ge=0, le=1024, strict=True)
    num_experts_per_tok: Count = 8
    norm_topk_prob: bool = False
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] | None = None

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A window covers every layer. transformers saves `num_experts` under another name."""
        saved = (
            {"num_experts": config["num_local_experts"]} if "num_local_experts" in config else {}
        )
        alike = {"layer_types": None, "rope_by_layer_type": None, "max_window_layers": 0}
        return {**saved, **config, **alike}

    @pydantic.model_validator(mode="after")
    def _check_experts(self) -> "Qwen3MoeConfig":
        if 0 < self.num_experts < self.num_experts_per_tok:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) is more than "
                f"num_experts ({self.num_experts})"
            )
        return self

    def has_experts(self, layer: int) -> bool:
        dense = layer in (self.mlp_only_layers or ()) or (layer + 1) % self.decoder_sparse_step
        return self.num_experts > 0 and not dense
