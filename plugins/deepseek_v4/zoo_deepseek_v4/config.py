"""DeepSeek V4's config.json, in its published spelling and in transformers'."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import pydantic

from zoo_core.plugin import PAGE_SIZE, Count, DecoderConfig, Rope, RopeSettings, Size, Storage

Attention = Literal[
    "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
]
SLIDING: Attention = "sliding_attention"
SPARSE: Attention = "compressed_sparse_attention"
HEAVY: Attention = "heavily_compressed_attention"
FP8: Storage = "fp8_e8m0"  # the scales are powers of two

_RATES = {SPARSE: 4, HEAVY: 128}
_BY_RATIO: dict[int, Attention] = {0: SLIDING, 4: SPARSE, 128: HEAVY}


class DeepseekV4Config(DecoderConfig, frozen=True):
    defaults: ClassVar[Mapping[str, Any]] = {
        "vocab_size": 129280,
        "hidden_size": 4096,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 43,
        "num_attention_heads": 64,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "o_lora_rank": 1024,
        "sliding_window": 128,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "index_topk": 512,
        "n_routed_experts": 256,
        "num_experts_per_tok": 6,
        "max_position_embeddings": 1048576,
    }

    num_attention_heads: Count
    num_key_value_heads: Literal[1] = 1
    head_dim: Size
    qk_rope_head_dim: Size
    q_lora_rank: Size
    o_groups: Size
    o_lora_rank: Size
    sliding_window: int = pydantic.Field(gt=0, le=4096, strict=True)  # it is loaded whole
    compress_rope: RopeSettings
    compress_ratios: tuple[Literal[0, 4, 128], ...] = ()
    layer_types: tuple[Attention, ...] | None = None
    compress_rates: dict[Attention, Size] = pydantic.Field(_RATES)
    index_n_heads: Size
    index_head_dim: Size
    index_topk: int = pydantic.Field(gt=0, le=4096, strict=True)  # PyPTO's topk takes no more
    hc_mult: Count = 4
    hc_sinkhorn_iters: Count = 20
    hc_eps: pydantic.FiniteFloat = 1e-6
    moe_intermediate_size: Size
    n_routed_experts: Count
    num_experts_per_tok: Size
    routed_scaling_factor: pydantic.FiniteFloat = 1.5
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    # At 0 DeepSeek's code does not clamp, and transformers clamps to zero.
    swiglu_limit: pydantic.PositiveFloat = 10.0
    num_hash_layers: pydantic.NonNegativeInt = 3
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None
    num_nextn_predict_layers: pydantic.NonNegativeInt = 1
    dspark_block_size: int | None = None

    @classmethod
    def normalize(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Sliding layers use plain RoPE; compressed layers another theta, with any YaRN."""
        rope = config["rope_parameters"]
        if not isinstance(rope, Mapping):
            return config
        main = rope.get("main") or {"rope_theta": config.get("rope_theta", 10000)}
        theta = config.get("compress_rope_theta", 160000)
        compress = rope.get("compress") or {"attention_factor": 1.0, **rope, "rope_theta": theta}
        fraction, dim = config.get("partial_rotary_factor"), config.get("head_dim")
        if fraction is None and "qk_rope_head_dim" not in config:
            fraction = 1 / 8
        if isinstance(fraction, int | float) and isinstance(dim, int):
            config = {**config, "qk_rope_head_dim": int(dim * fraction)}
        older = {SPARSE: config.get("compress_rate_csa"), HEAVY: config.get("compress_rate_hca")}
        if isinstance(rates := config.get("compress_rates") or _RATES, Mapping):
            given = {kind: rate for kind, rate in older.items() if rate is not None}
            config = {**config, "compress_rates": {**rates, **given}}
        return {**config, "rope_parameters": main, "compress_rope": compress}

    @pydantic.model_validator(mode="after")
    def _check_sizes(self) -> "DeepseekV4Config":
        layers, rope_dim = self.num_hidden_layers, self.qk_rope_head_dim
        if 0 < len(self.layer_types or self.compress_ratios) < layers:
            raise ValueError(f"compress_ratios or layer_types must have {layers} entries")
        if self.mlp_layer_types is not None and len(self.mlp_layer_types) < layers:
            raise ValueError(f"mlp_layer_types must have {layers} entries")
        if any(PAGE_SIZE % self.compress_rates.get(kind, 3) for kind in (SPARSE, HEAVY)):
            raise ValueError(
                f"compress_rates is {self.compress_rates}: both must divide {PAGE_SIZE}"
            )
        if self.num_attention_heads % self.o_groups:
            raise ValueError(
                f"num_attention_heads ({self.num_attention_heads}) is not divisible by "
                f"o_groups ({self.o_groups})"
            )
        if rope_dim % 2 or rope_dim > min(self.head_dim, self.index_head_dim):
            raise ValueError(f"qk_rope_head_dim ({rope_dim}) must be even, and fit in every head")
        if self.num_experts_per_tok > self.n_routed_experts:
            raise ValueError(
                f"num_experts_per_tok ({self.num_experts_per_tok}) is more than "
                f"n_routed_experts ({self.n_routed_experts})"
            )
        return self

    @property
    def has_mtp(self) -> bool:
        """A release with a DSpark drafter still counts one MTP layer, but stores none."""
        return self.num_nextn_predict_layers > 0 and not self.dspark_block_size

    def attention_of(self, layer: int) -> Attention:
        if not (self.layer_types or self.compress_ratios):  # transformers' default order
            return SPARSE if layer > 2 and layer % 2 else HEAVY
        return (
            self.layer_types[layer] if self.layer_types else _BY_RATIO[self.compress_ratios[layer]]
        )

    def is_hashed(self, layer: int) -> bool:
        if self.mlp_layer_types is None:
            return layer < self.num_hash_layers
        return self.mlp_layer_types[layer] == "hash_moe"

    def rope(self, kind: Attention) -> Rope:
        settings = self.rope_parameters if kind == SLIDING else self.compress_rope
        return Rope(self.qk_rope_head_dim, settings)
