"""DeepSeek V3 and R1: latent attention with no indexer."""

import json
from pathlib import Path

import pytest

import zoo_core
import zoo_deepseek_v3_2.model  # noqa: F401  (so that planted bugs reach its imports)
from zoo_core.testing import Conformance, assert_agrees_with_transformers, plant, save_checkpoint

V32 = json.loads(Path(__file__).with_name("tiny.json").read_text())
TINY = {key: value for key, value in V32.items() if not key.startswith("index_")}
TINY |= {"model_type": "deepseek_v3", "num_hidden_layers": 2}
GEOMETRIES = {
    "no low rank for the queries": {"q_lora_rank": None},
    "RoPE on halves, with biases": {"rope_interleave": False, "attention_bias": True},
    "odd sizes": {
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "kv_lora_rank": 144,
        "rope_scaling": None,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
    },
}


@pytest.mark.slow_inherited(
    "test_its_logic_holds_on_its_twin",
    "test_it_agrees_with_its_reference[float32]",
    "test_it_agrees_with_its_reference_in_w8a8",
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
    "test_no_launch_races",
    "test_a_sequence_does_not_depend_on_its_batch",
    "test_cached_decode_equals_prefill",
)
class TestConformance(Conformance):
    plugin = "zoo-deepseek-v3-2"
    # A dense layer, then MTP's experts.
    config = TINY | {
        "num_hidden_layers": 1,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 512,
    }
    speculative = "mtp"


@pytest.mark.parametrize(
    "geometry",
    [
        next(iter(GEOMETRIES)),
        *(pytest.param(one, marks=pytest.mark.slow) for one in [*GEOMETRIES][1:]),
    ],
)
def test_agrees_with_transformers_in_fp32(tmp_path, platform, geometry):
    folder = save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    assert_agrees_with_transformers(folder, 140, (1, 127), platform=platform)


@pytest.mark.slow
def test_a_missing_yarn_scale_is_named(tmp_path, platform, monkeypatch):
    folder = save_checkpoint(tmp_path / "model", TINY, num_hidden_layers=1)
    plant(
        monkeypatch,
        tmp_path,
        "zoo_deepseek_v3_2.kernels.dense:mla_decode",
        "config.softmax_scale",
        "48**-0.5",
    )
    report = zoo_core.validate(folder, None, platform, prompt_len=20, batch=1)
    assert (report.first_failure.layer, report.first_failure.stage) == (0, "attention")
