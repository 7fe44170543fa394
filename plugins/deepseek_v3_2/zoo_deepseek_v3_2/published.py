"""The published DeepSeek V3, R1 and V3.2."""

from zoo_core import NamedModel

_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 163840,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
# A dense layer and an MoE layer, with three experts a group, since a group scores by its best two.
_SMALLER = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 24}

MODELS = [
    NamedModel(
        name="deepseek-v3", repository="deepseek-ai/DeepSeek-V3", config=_V3, reductions=_SMALLER
    ),
    NamedModel(
        name="deepseek-r1", repository="deepseek-ai/DeepSeek-R1", config=_V3, reductions=_SMALLER
    ),
    NamedModel(
        name="deepseek-v3.2",
        repository="deepseek-ai/DeepSeek-V3.2",
        config=_V3 | _INDEXER | {"model_type": "deepseek_v32"},
        reductions=_SMALLER | {"index_topk": 64},  # which the validation's prompts pass
    ),
]
