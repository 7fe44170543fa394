import shutil

import pytest
import torch

import zoo_core
import zoo_deepseek_v4.model  # so that planted bugs reach its imports
from zoo_core.plugin import Spec
from zoo_core.testing import Conformance
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels.hyper import sinkhorn
from zoo_runner.execution.build import Build
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.describing import describe
from zoo_runner.testing.naive import assert_op_agrees, assert_ops_agree
from zoo_runner.testing.planting import plant
from zoo_runner.testing.saved import (
    edit_tensors,
    random_ids,
    save_checkpoint,
    save_published,
    transformers_greedy,
    transformers_logits,
)

PLUGIN = zoo_deepseek_v4.__name__
# The indexer has 32 heads: with few, ReLU makes exact ties common.
YARN = {"type": "yarn", "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
TINY = {
    "model_type": "deepseek_v4",
    "vocab_size": 256,
    "hidden_size": 128,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_hash_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 96,
    "o_groups": 2,
    "o_lora_rank": 48,
    "sliding_window": 16,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.0,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "compress_rope_theta": 160000,
    "rope_scaling": {**YARN, "factor": 16},
}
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
    folder = tmp_path_factory.mktemp("v4")
    return save_published(folder, TINY, num_hidden_layers=3, speculative="mtp")


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_what_transformers_saves_agrees_with_it_in_fp32(tmp_path, platform, geometry):
    save_checkpoint(tmp_path, TINY, **GEOMETRIES[geometry])
    model, ids = zoo_core.load(tmp_path, platform=platform, dtype="float32"), random_ids(270)
    expected = transformers_logits(tmp_path, ids)
    torch.testing.assert_close(model.logits(ids), expected, atol=1e-3, rtol=0)
    # Decoding crosses the first group, the window, and the first and second heavy groups.
    prompts = [random_ids(length, seed=length) for length in (1, 14, 125, 253)]
    completions = model.generate(prompts, max_tokens=4, ignore_eos=True)
    assert [c.token_ids for c in completions] == transformers_greedy(tmp_path, prompts, 4)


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
    save_published(tmp_path, TINY, quantized=False, num_hidden_layers=3)
    ids = random_ids(140)
    logits = zoo_core.load(tmp_path, platform=platform, dtype="float32").logits(ids)
    torch.testing.assert_close(logits, transformers_logits(tmp_path, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rounds", [1, 2, 20])
def test_sinkhorn_runs_every_round(platform, rounds):
    config = Spec({**TINY, "hc_sinkhorn_iters": rounds}, torch.float32).parse(DeepseekV4Config)
    assert_op_agrees(sinkhorn(config), torch.randn(19, 6, 4) * 4, platform=platform)


def test_state_does_not_grow_with_the_context():
    info = describe(resolve("deepseek-v4-flash"), Build())
    assert describe(resolve("deepseek-v4-flash-0731"), Build()).parameters == info.parameters
    sparse, heavy = (512 + 128) * 2 / 4, 512 * 2 / 128
    assert info.cache_bytes_per_token == 21 * sparse + 20 * heavy
    assert info.layers == {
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
        (0, "mlp", 0),  # the streams are all equal until attention has written them
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_is_named(published, platform, monkeypatch, tmp_path, bug):
    *edit, expected = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    sizes = {"prompt_len": 20, "batch": 1, "decode_steps": 1, "layers": expected[0] + 1}
    failure = zoo_core.validate(published, None, platform, **sizes).first_failure
    assert (failure.layer, failure.stage, failure.position) == expected
