"""gpt-oss's config.json. The defaults are transformers'."""

from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveFloat, model_validator

from zoo_core.plugin import Count, GroupedQueryConfig, Size

_YARN = {"type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}


class GptOssConfig(GroupedQueryConfig, frozen=True):
    quant_methods = ("mxfp4",)
    reads_attention_bias = True
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_parameters": _YARN,
    }

    head_dim: Size | None = 64
    num_key_value_heads: Size | None = 8
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...] | None = None
    num_local_experts: Count = Field(
        128, validation_alias=AliasChoices("num_experts", "num_local_experts")
    )
    num_experts_per_tok: Count = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(f"layer_types must have {self.num_hidden_layers} entries")
        if self.num_experts_per_tok > self.num_local_experts:
            raise ValueError("num_experts_per_tok is more than num_local_experts")
        if self.quant_method == "mxfp4" and (self.hidden_size % 32 or self.intermediate_size % 32):
            raise ValueError("in mxfp4, hidden_size and intermediate_size must be multiples of 32")
        return self

    @property
    def end_tokens(self) -> Collection[int]:
        return 200002, 200012  # <|return|> and <|call|>: config.json names only the first

    def slides(self, layer: int) -> bool:
        return self.layer_types[layer] == "sliding_attention" if self.layer_types else not layer % 2
