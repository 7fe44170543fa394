"""The published DeepSeek V4 models."""

from dataclasses import replace

from zoo_core import NamedModel

_SHARED = {
    "model_type": "deepseek_v4",
    "vocab_size": 129280,
    "num_hash_layers": 3,
    "num_nextn_predict_layers": 1,
    "num_key_value_heads": 1,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "scoring_func": "sqrtsoftplus",
    "swiglu_limit": 10.0,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "original_max_position_embeddings": 65536,
        "beta_fast": 32,
        "beta_slow": 1,
    },
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "expert_dtype": "fp4",
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# Selection starts after 4 * (index_topk + 1) tokens, which the validation's prompts then pass.
_FEWER = {"n_routed_experts": 12, "index_topk": 16}

_FLASH = NamedModel(
    name="deepseek-v4-flash",
    repository="deepseek-ai/DeepSeek-V4-Flash",
    config={
        **_SHARED,
        "hidden_size": 4096,
        "num_hidden_layers": 43,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "num_attention_heads": 64,
        "q_lora_rank": 1024,
        "o_groups": 8,
        "index_topk": 512,
        "n_routed_experts": 256,
        "moe_intermediate_size": 2048,
        "routed_scaling_factor": 1.5,
    },
    # The first four layers have every kind of attention and of routing.
    reductions={"num_hidden_layers": 4, **_FEWER},
)

MODELS = [
    _FLASH,
    replace(
        _FLASH,
        name="deepseek-v4-flash-0731",
        repository="deepseek-ai/DeepSeek-V4-Flash-0731",
        # In place of the MTP layer it has a drafter of three blocks, DSpark, which is not run.
        config={
            **_FLASH.config,
            "compress_ratios": [*_FLASH.config["compress_ratios"], 0, 0],
            "dspark_block_size": 5,
            "dspark_noise_token_id": 128799,
            "dspark_target_layer_ids": [40, 41, 42],
            "dspark_markov_rank": 256,
        },
    ),
    NamedModel(
        name="deepseek-v4-pro",
        repository="deepseek-ai/DeepSeek-V4-Pro",
        config={
            **_SHARED,
            "hidden_size": 7168,
            "num_hidden_layers": 61,
            "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
            "num_attention_heads": 128,
            "q_lora_rank": 1536,
            "o_groups": 16,
            "index_topk": 1024,
            "n_routed_experts": 384,
            "moe_intermediate_size": 3072,
            "routed_scaling_factor": 2.5,
        },
        reductions={"num_hidden_layers": 3, "num_hash_layers": 2, **_FEWER},
    ),
]
