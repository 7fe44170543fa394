import subprocess
import sys

import pytest

import zoo_core
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    assert_ops_agree,
    model_info,
    quantize_fp8,
    save_checkpoint,
)

TINY = {
    "model_type": "qwen3",
    "vocab_size": 320,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rope_theta": 1000000,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 48,
}
GEOMETRIES = {
    "8/8 heads, tied": {
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "head_dim": 16,
        "tie_word_embeddings": True,
    },
    "14/2 heads, odd sizes": {
        "num_attention_heads": 14,
        "hidden_size": 100,
        "intermediate_size": 333,
        "vocab_size": 301,
        "head_dim": 48,
    },
    "16/1 heads, 3 layers": {
        "num_attention_heads": 16,
        "num_key_value_heads": 1,
        "num_hidden_layers": 3,
        "rms_norm_eps": 0.01,
    },
    "experts after a dense layer": EXPERTS | {"mlp_only_layers": [0], "norm_topk_prob": True},
    "YaRN": {"head_dim": 128, "rope_theta": 10000, "rope_scaling": YARN},
}
# As published, counting a tied embedding once.
PARAMETERS = {
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
}


@pytest.mark.slow_inherited(
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
)
class TestConformance(Conformance):
    plugin = "zoo-qwen3"
    config = TINY | {"max_position_embeddings": 640}
    compiled = ("qwen3-14b", "qwen3-32b")
    ranks = (2, 4)
    sim_prompts = (530, 3)  # the softmax is then carried over two tiles of keys


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_agrees_with_transformers_in_fp32(tmp_path, platform, geometry):
    save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    assert_agrees_with_transformers(tmp_path, 270, platform=platform)


def test_each_op_agrees_with_its_naive_version(tmp_path, platform):
    assert_ops_agree(tmp_path, TINY | GEOMETRIES["14/2 heads, odd sizes"], platform=platform)


def test_an_fp8_release(tmp_path, platform):
    folder = save_checkpoint(tmp_path / "fp8", TINY)
    assert_agrees_with_transformers(folder, 40, plain=quantize_fp8(folder), platform=platform)
    assert zoo_core.validate(folder, platform=platform, prompt_len=20, batch=1).verdict == "pass"


@pytest.mark.parametrize("name", PARAMETERS)
def test_published_sizes(name):
    assert model_info(name)["parameters"] == PARAMETERS[name]


@pytest.mark.slow
def test_the_signature_command(platform):
    shorter = ("--layers", 1, "--prompt-len", 20, "--batch", 2, "--decode-steps", 1)
    command = [sys.executable, "-m", "zoo_core", "run", "qwen3-14b", "--validate", *shorter]
    out = subprocess.check_output([*map(str, command), "--platform", platform], text=True)
    assert "num_hidden_layers: 1, in place of 40" in out
    assert "with synthetic weights" in out
