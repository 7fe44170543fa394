import json
import shutil

import pytest
import torch
from support.bugs import first_failure, plant
from support.checkpoints import (
    edit_tensors,
    random_ids,
    save_checkpoint,
    save_published,
    transformers_greedy,
    transformers_logits,
)
from support.deepseek import TINY_V4
from support.kernels import launcher

import zoo_core
import zoo_deepseek_v4.model  # so that planted bugs reach its imports
from zoo_core.plugin import Spec
from zoo_core.testing import Conformance
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels.hyper import sinkhorn

PLUGIN = zoo_deepseek_v4.__name__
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
    config = TINY_V4 | {
        "num_hidden_layers": 3,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    }
    compiled = ("deepseek-v4-pro",)  # the larger in every size
    speculative = "mtp"
    ranks = (2, 4)
    sim_prompts = (15, 3)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v4")
    return save_published(folder, TINY_V4, num_hidden_layers=3, speculative="mtp")


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_what_transformers_saves_agrees_with_it_in_fp32(tmp_path, platform, geometry):
    save_checkpoint(tmp_path, TINY_V4, **GEOMETRIES[geometry])
    model, ids = zoo_core.load(tmp_path, platform=platform, dtype="float32"), random_ids(530)
    expected = transformers_logits(tmp_path, ids)
    torch.testing.assert_close(model.logits(ids), expected, atol=1e-3, rtol=0)
    # Decoding crosses the first group, the window, and the first and second heavy groups.
    prompts = [random_ids(length, seed=length) for length in (1, 14, 125, 253)]
    completions = model.generate(prompts, max_tokens=6, ignore_eos=True)
    assert [c.token_ids for c in completions] == transformers_greedy(tmp_path, prompts, 6)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_published_layout_validates_with_its_mtp_layer(published, platform, dtype):
    settings = {"prompt_len": 254, "batch": 2, "speculative": "mtp"}
    report = zoo_core.validate(published, None, platform, dtype, **settings)
    assert report.verdict == "pass", report.first_failure
    stages = {(check.layer, check.stage) for check in report.checks}
    assert stages >= {(3, "draft input"), (3, "attention"), (3, "mlp"), (None, "draft head")}


def test_the_published_layout_means_what_it_does_to_transformers(tmp_path, platform):
    """By its own loader, so the names and their meaning are checked by a third route."""
    save_published(tmp_path, TINY_V4, quantized=False, num_hidden_layers=3)
    ids = random_ids(140)
    logits = zoo_core.load(tmp_path, platform=platform, dtype="float32").logits(ids)
    torch.testing.assert_close(logits, transformers_logits(tmp_path, ids), atol=1e-3, rtol=0)


@pytest.mark.parametrize("rounds", [1, 2, 20])
def test_sinkhorn_runs_every_round(platform, rounds):
    config = Spec({**TINY_V4, "hc_sinkhorn_iters": rounds}, torch.float32).parse(DeepseekV4Config)
    mixes = torch.randn(19, 6, 4) * 4
    expected = mixes[:, 2:].softmax(-1) + 1e-6
    for done in range(rounds):
        if done:
            expected /= expected.sum(-1, keepdim=True) + 1e-6
        expected /= expected.sum(-2, keepdim=True) + 1e-6
    torch.testing.assert_close(launcher({"s": sinkhorn(config)}, platform)("s", mixes), expected)


def test_state_does_not_grow_with_the_context(zoo):
    info = json.loads(zoo("info", "deepseek-v4-flash", "--json")[1])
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
        f"{PLUGIN}.attention:WindowedAttention",
        "self.config.rope(self.kind)",
        "self.config.rope(SLIDING)",
        (1, "attention", 3),  # the first token that sees a compressed entry
    ),
    "no inverse RoPE": (
        f"{PLUGIN}.kernels.attention:_finished",
        "rotate_back(mix / (total + softmax.weight_of(sinks)), angles)",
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
        "zoo_core.runtime.checkpoint.quantized:dequantize_fp4",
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
def test_a_planted_bug_is_named(zoo, published, platform, monkeypatch, tmp_path, bug):
    *edit, expected = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    shorter = ("--prompt-len", 20, "--batch", 1, "--layers", 2, "--platform", platform)
    failure = first_failure(zoo, published, *shorter)
    assert (failure["layer"], failure["stage"], failure["position"]) == expected
