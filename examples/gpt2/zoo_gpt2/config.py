from typing import Literal

from pydantic import Field, PositiveFloat

from zoo_core.plugin import Count, DecoderConfig, Size


class GPT2Config(DecoderConfig, frozen=True):
    hidden_size: Size = Field(alias="n_embd")
    num_hidden_layers: Count = Field(alias="n_layer")
    num_attention_heads: Count = Field(alias="n_head")
    max_position_embeddings: Size = Field(alias="n_positions")
    n_inner: Size | None = None
    layer_norm_epsilon: PositiveFloat = 1e-5
    tie_word_embeddings: bool = True
    activation_function: Literal["gelu_new", "gelu", "relu"] = "gelu_new"
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
