"""The published GLM-5 models."""

from zoo_core import NamedModel

_GLM_5 = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 154880,
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 2048,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 202752,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
    "tie_word_embeddings": False,
    "eos_token_id": [154820, 154827, 154829],
}
_GLM_5_2 = _GLM_5 | {
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "max_position_embeddings": 1048576,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
}
# A dense layer and an MoE layer, and a top-k that the validation's prompts pass.
_SMALLER = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "index_topk": 64,
}

MODELS = [
    NamedModel(name="glm-5", repository="zai-org/GLM-5", config=_GLM_5, reductions=_SMALLER),
    NamedModel(
        name="glm-5.2",
        repository="zai-org/GLM-5.2",
        config=_GLM_5_2,
        reductions=_SMALLER | {"index_skip_topk_offset": 1},  # so the second layer shares
    ),
]
