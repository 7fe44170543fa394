import json

import pytest

import zoo_core
import zoo_glm.model  # noqa: F401  (so that planted bugs reach its imports)
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    model_info,
    plant,
    save_checkpoint,
)

# The indexer has 32 heads: with few, ReLU makes exact ties common.
TINY = {
    "model_type": "glm_moe_dsa",
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 192,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 16,
    "indexer_types": ["full", "shared"],
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 512,
}
GEOMETRIES = {
    "an indexer in every layer": {"indexer_types": None},
    "every third layer, odd sizes": {
        "indexer_types": None,
        "index_topk_freq": 3,
        "index_skip_topk_offset": 1,
        "num_hidden_layers": 5,
        "index_topk": 21,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "n_group": 3,
        "topk_group": 2,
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
    plugin = "zoo-glm"
    config = TINY | {"num_nextn_predict_layers": 1}
    speculative = "mtp"


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("glm"), TINY)


def test_a_layer_that_shares_an_indexer_agrees_with_transformers(tiny, platform):
    assert_agrees_with_transformers(tiny, 60, (30,), platform=platform)


@pytest.mark.slow
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_other_geometries_agree_with_transformers(tmp_path, platform, geometry):
    folder = save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    assert_agrees_with_transformers(folder, 140, (1, 127), platform=platform)


def test_a_layer_that_shares_an_indexer_is_validated_alone(tiny, platform):
    report = zoo_core.validate(tiny, None, platform, only="1:attention", prompt_len=40, batch=1)
    assert report.verdict == "pass", report.first_failure


@pytest.mark.slow
def test_a_wrong_choice_that_is_handed_on_fails(tiny, platform, monkeypatch, tmp_path):
    right = 'self.step.handed["keys"] = selected = super().forward(x, q_latent)'
    wrong = 'selected = super().forward(x, q_latent); self.step.handed["keys"] = selected * 0'
    plant(monkeypatch, tmp_path, "zoo_glm.model:Indexer", right, wrong)
    assert zoo_core.validate(tiny, None, platform).verdict == "fail"


def test_a_first_layer_with_no_indexer_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY | {"indexer_types": ["shared", "full"]}))
    with pytest.raises(zoo_core.ZooError, match="layer 0 shares an indexer's choice"):
        model_info(tmp_path)


def test_published_size():
    assert round(model_info("glm-5")["parameters"] / 1e9) == 744
