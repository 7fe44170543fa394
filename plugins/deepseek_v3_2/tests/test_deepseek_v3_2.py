import json
import shutil
from pathlib import Path

import pytest
import torch

import zoo_core
import zoo_deepseek_v3_2.model  # so that planted bugs reach its imports
from zoo_core.testing import (
    Conformance,
    assert_agrees_with_transformers,
    assert_ops_agree,
    edit_tensors,
    model_info,
    plant,
    quantize_fp8,
    save_checkpoint,
)

PLUGIN = zoo_deepseek_v3_2.__name__
# The indexer has 32 heads: with few, ReLU makes exact ties common.
TINY = json.loads(Path(__file__).with_name("tiny.json").read_text())
GEOMETRIES = {
    "tiny": {},
    "all experts, odd sizes": {
        "first_k_dense_replace": 0,
        "num_hidden_layers": 2,
        "num_attention_heads": 5,
        "num_key_value_heads": 5,
        "kv_lora_rank": 144,
        "index_topk": 21,
        "index_n_heads": 24,
        "n_routed_experts": 15,
        "n_group": 5,
        "topk_group": 3,
        "num_experts_per_tok": 4,
        "n_shared_experts": 2,
        "norm_topk_prob": False,
        "rms_norm_eps": 0.01,
    },
    "one group, no YaRN": {
        "num_hidden_layers": 2,
        "n_group": 1,
        "topk_group": 1,
        "rope_scaling": None,
        "qk_rope_head_dim": 32,
        "moe_intermediate_size": 160,
    },
}


@pytest.mark.slow_inherited(
    "test_its_logic_holds_on_its_twin",
    "test_no_launch_races",
    "test_it_agrees_with_its_reference[float32]",
    "test_it_agrees_with_its_reference_in_w8a8",
    "test_it_agrees_with_its_reference_across_ranks",
    "test_every_kernel_keeps_the_hardware_rules_and_agrees_with_sim",
    "test_every_kernel_compiles",
)
class TestConformance(Conformance):
    plugin = "zoo-deepseek-v3-2"
    # A dense layer, then MTP's experts.
    config = TINY | {
        "num_hidden_layers": 1,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 512,
    }
    compiled = ("deepseek-v3.2",)
    speculative = "mtp"
    ranks = (2, 4)


@pytest.fixture(scope="module")
def fp8(tmp_path_factory):
    folder = save_checkpoint(tmp_path_factory.mktemp("v32") / "fp8", TINY, num_hidden_layers=2)
    quantize_fp8(folder, block=(64, 64))
    return folder


@pytest.mark.parametrize(
    ("geometry", "storage"),
    [
        ("tiny", "fp8"),
        pytest.param("all experts, odd sizes", "plain", marks=pytest.mark.slow),
        pytest.param("one group, no YaRN", "fp8", marks=pytest.mark.slow),
    ],
)
def test_agrees_with_transformers_in_fp32(tmp_path, platform, geometry, storage):
    folder = save_checkpoint(tmp_path / "model", TINY, **GEOMETRIES[geometry])
    plain = quantize_fp8(folder) if storage == "fp8" else folder
    assert_agrees_with_transformers(folder, 140, (1, 15, 127), plain=plain, platform=platform)


@pytest.mark.slow
def test_each_op_agrees_with_its_naive_version(tmp_path, platform):
    assert_ops_agree(
        tmp_path, TINY | GEOMETRIES["all experts, odd sizes"], (37, 3), platform=platform
    )


@pytest.mark.slow
def test_a_top_k_of_more_than_one_tile(tmp_path, platform):
    save_checkpoint(tmp_path, TINY, num_hidden_layers=1, index_topk=520)
    report = zoo_core.validate(tmp_path, None, platform, "float32", prompt_len=600, batch=1)
    assert report.verdict == "pass", report.first_failure


def test_a_true_near_tie_passes(fp8, tmp_path, platform):
    """Twin experts' scores differ by less than BF16 can see, so the sides choose differently."""

    def twin(tensors):
        router, bias = (
            f"model.layers.1.mlp.gate.{n}" for n in ("weight", "e_score_correction_bias")
        )
        tensors[router][1::2] = tensors[router][::2] * (1 + 1e-3 * torch.randn(8, 128))
        tensors[bias][1::2] = tensors[bias][::2]

    edit_tensors(shutil.copytree(fp8, tmp_path / "twins"), twin)
    report = zoo_core.validate(tmp_path / "twins", platform=platform, prompt_len=60, batch=2)
    (choice,) = (check for check in report.checks if check.metric == "choice of experts")
    assert report.verdict == "pass", report.first_failure
    assert choice.error > 0


BUGS = {
    "the indexer rotates adjacent pairs": (
        f"{PLUGIN}.attention:LightningIndexer",
        "if not interleaved:",
        "if interleaved:",
        (0, "attention", "choice of keys"),
    ),
    "the newest position is never selected": (
        "zoo_core.layers.selection:TopKeys",
        "visible[:, 1:].float()",
        "(visible[:, 1:] - (visible[:, 1:] > 16).int()).float()",
        (0, "attention", "choice of keys"),
    ),
    "no YaRN softmax scale": (
        f"{PLUGIN}.kernels.mla:sparse_attention",
        "config.softmax_scale",
        "48**-0.5",
        (0, "attention", "relative L2"),
    ),
    "the bias is in the routing weights": (
        "zoo_core.layers.routing:Router",
        "self.routing_weights(logits,",
        "self.routing_weights((logits.sigmoid() + self.score_bias).logit(1e-3),",
        (1, "mlp", "relative L2"),
    ),
    "no group limit": (
        "zoo_core.ops.routing:choose_experts",
        "pypto.eq(distance, 0.0)",
        "pypto.ge(distance, 0.0)",
        (1, "mlp", "choice of experts"),
    ),
    "one scale block is shifted": (
        "zoo_runner.checkpoint.quantized:dequantize_fp8",
        "enumerate(scales.float())",
        "enumerate(scales[[0, 1, 1]] if codes.shape == (192, 128) else scales)",
        (0, "mlp", "relative L2"),
    ),
}


@pytest.mark.parametrize(
    "bug",
    [pytest.param(bug, marks=pytest.mark.slow) if bug != "no group limit" else bug for bug in BUGS],
)
def test_a_planted_bug_is_named(fp8, platform, monkeypatch, tmp_path, bug):
    *edit, expected = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    failure = zoo_core.validate(fp8, None, platform, prompt_len=50, batch=2).first_failure
    assert (failure.layer, failure.stage, failure.metric) == expected


def test_the_mtp_layer_is_accounted_for(fp8, tmp_path):
    folder = shutil.copytree(fp8, tmp_path / "mtp")
    edit_tensors(folder, lambda t: t.update({"model.layers.2.enorm.weight": torch.ones(128)}))
    with pytest.warns(UserWarning, match=r"Skipping the tensor model\.layers\.2\.enorm\.weight"):
        zoo_core.load(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    assert zoo_core.load(folder).logits([1]).shape == (1, 256)


def test_published_size():
    assert model_info("deepseek-v3.2")["parameters"] == 671_877_944_064
    assert model_info("deepseek-r1")["parameters"] == 671_026_419_200
