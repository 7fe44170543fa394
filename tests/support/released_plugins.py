"""Validate the released plugins that PYTHONPATH holds. Arguments: variant, platform, a folder."""

import os
import sys
from pathlib import Path

import zoo_core
from zoo_core.testing import synthetic_checkpoint

COMMON = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
}
DENSE = {"intermediate_size": 160, "num_hidden_layers": 1, "num_key_value_heads": 2, "head_dim": 32}
DEEPSEEK = {
    "moe_intermediate_size": 32,
    "q_lora_rank": 96,
    "qk_rope_head_dim": 16,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "num_experts_per_tok": 3,
    "n_routed_experts": 8,
    "routed_scaling_factor": 1.5,
    "num_nextn_predict_layers": 1,
}
CONFIGS = {
    "zoo_toy": {"model_type": "toy", **DENSE},
    "zoo_llama": {"model_type": "llama", **DENSE},
    "zoo_qwen3": {"model_type": "qwen3", **DENSE},
    "zoo_qwen3_5": {
        **DENSE,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 2,
        "head_dim": 64,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 16,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
        },
    },
    "zoo_deepseek_v3_2": {
        **DEEPSEEK,
        "model_type": "deepseek_v32",
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "intermediate_size": 192,
        "num_key_value_heads": 4,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 32,
        "v_head_dim": 48,
        "index_topk": 16,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 1,
    },
    "zoo_deepseek_v4": {
        **DEEPSEEK,
        "model_type": "deepseek_v4",
        "num_hidden_layers": 2,
        "num_hash_layers": 1,
        "compress_ratios": [128, 4, 0],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "num_key_value_heads": 1,
        "head_dim": 64,
        "o_groups": 2,
        "o_lora_rank": 48,
        "sliding_window": 16,
        "index_topk": 8,
        "swiglu_limit": 1.0,
        "compress_rope_theta": 160000,
    },
}
VARIANTS = {
    "plain": {},
    "w8a8": {"quantization": "w8a8"},
    "mtp": {"speculative": "mtp"},
    "ranks": {"tensor_parallel_size": 2, "dtype": "float32"},
}

variant, platform, scratch = sys.argv[1:]
for package, config in CONFIGS.items():
    assert str(Path(__import__(package).__file__).parents[1]) in os.environ["PYTHONPATH"]
    if variant == "mtp" and "deepseek" not in package:
        continue
    options = {"plugin": package, **VARIANTS[variant]}
    folder = synthetic_checkpoint(
        Path(scratch, package),
        COMMON | config,
        plugin=package,
        speculative=options.get("speculative"),
    )
    sizes = {"batch": 1, "prompt_len": 20, "decode_steps": 1}
    report = zoo_core.validate(folder, platform=platform, **sizes, **options)
    print(f"{package}: {report.verdict}", flush=True)
    assert report.verdict == "pass", report.first_failure
