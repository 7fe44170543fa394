import json
import shutil
from pathlib import Path

import pytest
import torch

import zoo_core
import zoo_deepseek_v4.model  # so that planted bugs reach its imports
from zoo_core.plugin import Spec
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    assert_op_agrees,
    assert_ops_agree,
    edit_tensors,
    model_info,
    plant,
    save_checkpoint,
    synthetic_checkpoint,
)
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels.hyper import sinkhorn

PLUGIN = zoo_deepseek_v4.__name__
# The indexer has 32 heads: with few, ReLU makes exact ties common.
TINY = json.loads(Path(__file__).with_name("tiny.json").read_text())
GEOMETRIES = {
    "flash's order": {},
    "pro's order, odd sizes": {
        "num_hidden_layers": 3,
        "compress_ratios": [128, 4, 0],
        "num_hash_layers": 1,
        "num_attention_heads": 6,
        "o_groups": 3,
        "head_dim": 48,
        "sliding_window": 100,
        "index_topk": 1,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 2,
        "n_routed_experts": 7,
        "rope_scaling": None,
    },
}


@pytest.mark.slow_inherited(
    "test_its_logic_holds_on_its_twin",
    "test_no_launch_races",
    "test_it_agrees_with_its_reference[float32]",
    "test_it_agrees_with_its_reference_in_w8a8",
    "test_cached_decode_equals_prefill",
    "test_a_sequence_does_not_depend_on_its_batch",
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
)
class TestConformance(Conformance):
    plugin = "zoo-deepseek-v4"
    config = TINY | {
        "num_hidden_layers": 3,
        "max_position_embeddings": 512,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    }
    compiled = ("deepseek-v4-pro",)  # the larger in every size
    speculative = "mtp"
    ranks = (2, 4)
    sim_prompts = (15, 3)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    config = TINY | {"num_hidden_layers": 3, "quantization_config": {"quant_method": "fp8"}}
    return synthetic_checkpoint(tmp_path_factory.mktemp("v4"), config, speculative="mtp")


@pytest.mark.slow
@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_what_transformers_saves_agrees_with_it_in_fp32(tmp_path, platform, geometry):
    save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    # Decoding crosses the first group, the window, and the first and second heavy groups.
    assert_agrees_with_transformers(tmp_path, 270, (1, 14, 125, 253), platform=platform)


@pytest.mark.slow
def test_each_op_agrees_with_its_naive_version(tmp_path, platform):
    assert_ops_agree(tmp_path, TINY | GEOMETRIES["pro's order, odd sizes"], platform=platform)


@pytest.mark.slow
def test_the_published_layout_validates_with_its_mtp_layer(published, platform):
    settings = {"prompt_len": 30, "batch": 1, "speculative": "mtp"}
    report = zoo_core.validate(published, None, platform, "float32", **settings)
    assert report.verdict == "pass", report.first_failure
    stages = {(check.layer, check.stage) for check in report.checks}
    assert stages >= {(3, "draft input"), (3, "attention"), (3, "mlp"), (None, "draft head")}


def test_the_published_layout_means_what_it_does_to_transformers(tmp_path, platform):
    """By its own loader, so the names and their meaning are checked by a third route."""
    synthetic_checkpoint(tmp_path, TINY | {"num_hidden_layers": 3})
    assert_agrees_with_transformers(tmp_path, 140, platform=platform)


@pytest.mark.parametrize("rounds", [1, 2, 20])
def test_sinkhorn_runs_every_round(platform, rounds):
    config = Spec({**TINY, "hc_sinkhorn_iters": rounds}, torch.float32).parse(DeepseekV4Config)
    assert_op_agrees(sinkhorn(config), torch.randn(19, 6, 4) * 4, platform=platform)


@pytest.mark.slow
def test_state_does_not_grow_with_the_context():
    info = model_info("deepseek-v4-flash")
    assert model_info("deepseek-v4-flash-0731")["parameters"] == info["parameters"]
    sparse, heavy = (512 + 128) * 2 / 4, 512 * 2 / 128
    assert info["cache_bytes_per_token"] == 21 * sparse + 20 * heavy
    assert info["layers"] == {
        "window/hash": 2,
        "sparse/hash": 1,
        "heavy/learned": 20,
        "sparse/learned": 20,
    }


def test_an_expert_id_out_of_range_is_named(published, tmp_path):
    folder = shutil.copytree(published, tmp_path / "bad")
    edit_tensors(folder, lambda tensors: tensors["layers.1.ffn.gate.tid2eid"][5].fill_(8))
    with pytest.raises(zoo_core.ZooError, match=r"tid2eid holds ids outside 0\.\.7"):
        zoo_core.load(folder)


BUGS = {
    "one RoPE table for all layers": (
        f"{PLUGIN}.attention:CompressedSparseAttention",
        '"sparse", SPARSE',
        '"sparse", SLIDING',
        (1, "attention", 3),  # the first token that sees a compressed entry
    ),
    "no inverse RoPE": (
        f"{PLUGIN}.kernels.attention:_finished",
        "rotate_last(mix / (total + softmax.weight_of(sinks)), angles)",
        "mix / (total + softmax.weight_of(sinks))",
        (0, "attention", 1),
    ),
    "a dropped sink": (
        f"{PLUGIN}.kernels.attention:_finished",
        "(total + softmax.weight_of(sinks))",
        "total",
        (0, "attention", 0),
    ),
    "the newest compressed entry is missing": (
        f"{PLUGIN}.rings:WindowRing",
        "(position + 1) // ratio",
        "position // ratio",
        (1, "attention", 3),
    ),
    "the FP4 nibbles are swapped": (
        "zoo_runner.checkpoint.quantized:dequantize_fp4",
        "nibbles[byte % 16], nibbles[byte // 16]",
        "nibbles[byte // 16], nibbles[byte % 16]",
        (0, "mlp", 0),
    ),
    "the mixing matrix is transposed": (
        f"{PLUGIN}.kernels.hyper:hyper_write",
        "target + source * count",
        "target * count + source",
        (0, "attention", None),  # its streams are all equal, so only the naive version tells
    ),
}


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=pytest.mark.slow) if "FP4" not in bug else bug for bug in BUGS]
)
def test_a_planted_bug_is_named(published, platform, monkeypatch, tmp_path, bug):
    *edit, expected = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    sizes = {"prompt_len": 20, "batch": 1, "decode_steps": 1, "layers": expected[0] + 1}
    failure = zoo_core.validate(published, None, platform, **sizes).first_failure
    assert (failure.layer, failure.stage, failure.position) == expected
