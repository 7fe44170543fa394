"""Bugs that a short, mild workload misses. The default validation must place each of them."""

import json
import shlex

import pytest
from support.bugs import plant
from support.checkpoints import TINY_QWEN3, save_checkpoint, save_published
from support.deepseek import TINY_V4, TINY_V32

from zoo_ascend.platforms import Emu
from zoo_core.discovery.registry import Registry
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.validation.cases.plan import LOGIC
from zoo_runner.validation.cases.setup import twin_network

OPS = "zoo_core.ops"
DECODE = f"{OPS}.attention:decode_attention"
SOFTMAX = f"{OPS}.attention:OnlineSoftmax"
# name: (what is edited, right, wrong), (the first wrong stage, its earliest possible position)
BUGS = {
    "decode forgets all but its last tile": (
        (DECODE, "bool(pypto.cond(start == first))", "True"),
        ("attention", 128),
    ),
    "later pages of a tile are wrong": (
        (f"{OPS}.kv_cache:read_pages", "offset // page_rows)", "min(offset // page_rows, 2))"),
        ("attention", 384),
    ),
    "the peak goes stale on the third tile": (
        (SOFTMAX, "= peak, total, mix", "= peak if first else self._peak * 1.0, total, mix"),
        ("attention", 256),
    ),
    "each tile's peak replaces the running maximum": (
        (SOFTMAX, "pypto.maximum(peak, before)", "peak * 1.0"),
        ("attention", 128),
    ),
    "RoPE's positions in FP16": (
        (f"{OPS}.rope:_table", "dtype=torch.float32)", "dtype=torch.float32).half().float()"),
        ("attention", 2049),
    ),
    "the fourth sequence reads the third's pages": (
        (DECODE, "block_table, sequence,", "block_table, sequence - (sequence == 3),"),
        ("attention", 0),
    ),
    "chunks of two tokens are skipped": (
        ("zoo_core.plugin.step:Step", "tokens > 1", "tokens > 2"),
        ("attention", 0),
    ),
    "a softmax with no maximum subtracted": (
        (SOFTMAX, "pypto.amax(scores, -1, keepdim=True)", "pypto.amax(scores, -1, True) * 0.0"),
        ("attention", 0),
    ),
    "attention 4% too large": ((DECODE, "mix / total", "mix / total * 1.04"), ("attention", 0)),
    "the MLP 2% too large": (
        (f"{OPS}.activations:gated", "(gate) * up", "(gate) * up * 1.02"),
        ("mlp", 0),
    ),
    "epsilon ten times too large": (
        (f"{OPS}.norm:rms_normalize", "+ eps", "+ eps * 10"),
        ("attention", 0),
    ),
    "the same in the norm of a head": (
        ("zoo_qwen3.kernels.qk_norm_rope:qk_norm_rope", "(x, eps)", "(x, eps * 10)"),
        ("attention", 0),
    ),
}


def failed(zoo, *arguments):
    status, out, err = zoo("run", *arguments, "--validate", "--json")
    assert status == 1, err or out
    return json.loads(out)


@pytest.fixture(autouse=True)
def _imported():
    """So that a planted bug reaches them."""
    import zoo_qwen3.model  # noqa: F401


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.slow
def test_the_logic_run_places_a_bug(zoo, platform, monkeypatch, tmp_path, bug):
    edit, (stage, earliest) = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    arguments = ("--twin", "logic", "--only", f"0:{stage}", "--platform", platform)
    report = failed(zoo, "qwen3-0.6b", *arguments)
    failure = report["first_failure"]
    assert (failure["layer"], failure["stage"], failure["twin"]) == (0, stage, "logic")
    assert earliest <= failure["position"] < earliest + 512


def test_the_default_run_includes_it_and_says_how_to_replay_it(zoo, tiny, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, *BUGS["the MLP 2% too large"][0])
    report = failed(zoo, tiny)
    failure = report["first_failure"]
    assert (failure["layer"], failure["stage"], failure["looks_like"]) == (0, "mlp", "logic")
    assert all(check["passed"] for check in report["checks"] if not check["twin"])
    assert failed(zoo, *shlex.split(report["replay"])[2:])["checks"] == [failure]


@pytest.mark.slow
def test_what_only_rounding_spoils_at_a_long_context(zoo, monkeypatch, tmp_path):
    """FP32 holds every position, so the logic run cannot see this."""
    plant(monkeypatch, tmp_path, *BUGS["RoPE's positions in FP16"][0])
    failure = failed(zoo, "qwen3-0.6b", "--twin", "precision")["first_failure"]
    assert (failure["stage"], failure["position"]) == ("attention", 2049)


@pytest.mark.slow
def test_a_window_that_a_plugin_ignores(zoo, tmp_path, monkeypatch):
    """The Llama plugin knows nothing of windows, and transformers' Mistral does."""
    config = {**TINY_QWEN3, "model_type": "mistral", "max_position_embeddings": 1400}
    folder = save_checkpoint(tmp_path, config, sliding_window=1024, num_hidden_layers=1)
    llama = Registry().serving("llama")
    monkeypatch.setattr(Registry, "serving", lambda *_: llama)
    failure = failed(zoo, folder)["first_failure"]
    assert (failure["stage"], failure["position"] // 8) == ("attention", 1024 // 8)


def test_an_embeddings_scale_that_a_plugin_forgets(zoo, tmp_path, monkeypatch):
    """Gemma's tensors are named as Llama's."""
    config = {**TINY_QWEN3, "model_type": "gemma", "hidden_act": "silu", "num_hidden_layers": 1}
    llama = Registry().serving("llama")
    monkeypatch.setattr(Registry, "serving", lambda *_: llama)
    report = failed(zoo, save_checkpoint(tmp_path, config), "--prompt-len", 3)
    assert report["first_failure"]["stage"] == "embedding"


def test_the_last_few_logits_are_judged(zoo, tmp_path, monkeypatch):
    from zoo_core.layers.vocabulary import Head

    def spoilt(self, hidden, honest=Head.forward):
        logits = honest(self, hidden)
        logits[:, -8:] = 0
        return logits

    monkeypatch.setattr(Head, "forward", spoilt)
    folder = save_checkpoint(tmp_path, vocab_size=50_000, num_hidden_layers=1)
    failure = failed(zoo, folder, "--prompt-len", 9)["first_failure"]
    assert (failure["stage"], failure["metric"]) == ("head", "largest difference")


@pytest.mark.parametrize(
    "wrong", ["pypto.minimum(ids, ids.shape[-1] - 17.0)", "pypto.maximum(ids, 1.0)"]
)
def test_a_pick_that_misses_an_end_of_the_vocabulary(zoo, tiny, monkeypatch, tmp_path, wrong):
    plant(
        monkeypatch,
        tmp_path,
        f"{OPS}.vocabulary:_first_maximum",
        "is_best, ids",
        f"is_best, {wrong}",
    )
    failure = failed(zoo, tiny, "--prompt-len", 9, "--layers", 1)["first_failure"]
    assert failure["stage"] == "pick"


def test_matmuls_that_accumulate_in_bf16(zoo, tiny, monkeypatch, tmp_path):
    right = "pypto.matmul(x, weights, DT_FP32, b_trans=True)"
    wrong = "to_fp32(pypto.matmul(x, weights, x.dtype, b_trans=True))"
    plant(monkeypatch, tmp_path, f"{OPS}.linear:multiply", right, wrong)
    failure = failed(zoo, tiny, "--prompt-len", 9, "--platform", "emu")["first_failure"]
    assert (failure["layer"], failure["stage"]) == (0, "attention")
    assert "planted_multiply.py:" in failure["detail"]
    assert "accumulates in bfloat16" in failure["detail"]


def test_a_tile_that_overflows_its_buffer(zoo, monkeypatch, tmp_path):
    right = "min(count, PAGE_SIZE), keys[0].dtype)"
    wrong = f"""{right}
    if count > PAGE_SIZE:
        pypto.set_cube_tile_shapes([16, 16], [256, 256], [256, 256])"""
    plant(monkeypatch, tmp_path, f"{OPS}.attention:_scores", right, wrong)
    folder = save_checkpoint(tmp_path / "wide", head_dim=256, num_hidden_layers=1)
    failure = failed(zoo, folder)["first_failure"]
    assert (failure["layer"], failure["stage"]) == (0, "attention")
    assert "planted__scores.py:" in failure["detail"]
    assert "L0B holds 64 KB" in failure["detail"]


def one_layer(folder, config, context, **changes):
    changes |= {"num_hidden_layers": 1, "max_position_embeddings": context, "rope_scaling": None}
    return save_published(folder, config, quantized=False, **changes)


@pytest.mark.slow
def test_a_clamp_that_is_deleted(zoo, monkeypatch, tmp_path):
    folder = one_layer(tmp_path / "v4", TINY_V4, 64, swiglu_limit=10.0)
    plant(monkeypatch, tmp_path, f"{OPS}.activations:gated", "limit is not None", "False")
    assert failed(zoo, folder, "--twin", "logic", "--only", "0:mlp")["first_failure"]["failed_rows"]


@pytest.mark.slow
def test_experts_that_wrap_round(zoo, monkeypatch, tmp_path):
    folder = one_layer(tmp_path / "v3", TINY_V32, 64, first_k_dense_replace=0, n_routed_experts=40)
    edit = (f"{OPS}.expert_matmuls:_product", "(stack, expert,", "(stack, expert % 32,")
    plant(monkeypatch, tmp_path, *edit)
    assert failed(zoo, folder, "--twin", "logic", "--only", "0:mlp")["first_failure"]["failed_rows"]


@pytest.mark.slow
def test_a_top_k_that_forgets_earlier_rounds(zoo, monkeypatch, tmp_path):
    folder = one_layer(tmp_path / "v4", TINY_V4, 2400, compress_ratios=[4, 0])
    plant(monkeypatch, tmp_path, f"{OPS}.selection:top_keys", "is_first(stretch)", "True")
    report = failed(zoo, folder, "--twin", "logic", "--only", "0:attention")
    failure = report["first_failure"]
    assert failure["metric"] == "choice of keys"
    assert failure["sequence"] >= report["twins"][0]["sequences"] - 3  # in the long one's steps


@pytest.mark.parametrize(
    "name",
    [
        "deepseek-v3.2",
        *(pytest.param(f"deepseek-v4-{n}", marks=pytest.mark.slow) for n in ("flash", "pro")),
    ],
)
def test_a_twin_keeps_the_published_experts_and_thresholds(name):
    source = resolve(name)
    model = Network(source.plugin, source.config, Build(), Emu())
    twin = twin_network(source, model, LOGIC).config
    assert twin.hidden_size < 256
    for key in ("n_routed_experts", "num_experts_per_tok", "index_topk"):
        assert getattr(twin, key) == source.config[key]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v3.2", "deepseek-v4-flash"])
def test_an_indexer_that_is_wrong_only_at_the_published_size(zoo, monkeypatch, tmp_path, name):
    """The twin has two heads, so the model's own prompt must be long enough to choose keys."""
    right, wrong = "head_weights, token * heads", "head_weights, token * min(heads, 32)"
    plant(monkeypatch, tmp_path, f"{OPS}.selection:index_scores", right, wrong)
    failure = failed(zoo, name)["first_failure"]
    assert (failure["twin"], failure["metric"]) == (None, "choice of keys")
