"""Bugs in what a thin twin never runs: the real tilings, the engine, and large values."""

import json
from dataclasses import replace

import pytest
import torch
from support.bugs import plant
from support.checkpoints import TINY_QWEN3, TINY_QWEN3_MOE, edit_tensors, save_checkpoint
from support.deepseek import TINY_V32

import zoo_core
import zoo_qwen3.model  # noqa: F401  (so that planted bugs reach its imports)
from zoo_ascend.platforms import Emu
from zoo_core.layers import QuantMethod
from zoo_core.plugin import Step
from zoo_core.plugin.config import flattened
from zoo_core.reference import through_int8
from zoo_core.testing import synthetic_checkpoint
from zoo_runner.engine.executor import Executor
from zoo_runner.execution.build import Build
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.validation import validation
from zoo_runner.validation.cases.coincidences import coincidences
from zoo_runner.validation.cases.plan import LOGIC
from zoo_runner.validation.cases.setup import twin_network

ATTENTION = "zoo_core.ops.attention"
ONE_LAYER = TINY_QWEN3 | {"num_hidden_layers": 1}
SHORT = {"prompt_len": 20, "batch": 2, "decode_steps": 1}
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_race_check(monkeypatch):
    """It takes half of the time, and has tests of its own."""
    monkeypatch.setattr("zoo_runner.validation.races.VALIDATED_STEPS", ())


def failure_of(zoo, *arguments):
    status, out, err = zoo("run", *arguments, "--validate", "--json")
    assert status == 1, err or out
    report = json.loads(out)
    return report["first_failure"], report


@slow
def test_a_bug_in_a_shipped_tiling(zoo, monkeypatch, tmp_path):
    right, wrong = "head // group * head_dim", "first_head // group * head_dim"
    plant(monkeypatch, tmp_path, f"{ATTENTION}:prefill_attention", right, wrong)
    failure, report = failure_of(zoo, "qwen3-14b")
    assert failure["launch"] == "prefill_attention with heads_per_body=8"
    assert report["wrong_op"]["kernel"] == "prefill_attention"


@slow
def test_a_bug_that_needs_many_heads_and_many_keys(zoo, monkeypatch, tmp_path):
    right = "softmax.add(scores, values, is_start)"
    wrong = "softmax.add(scores, values, is_start or head_dim == 128)"
    plant(monkeypatch, tmp_path, f"{ATTENTION}:decode_attention", right, wrong)
    assert failure_of(zoo, "qwen3-0.6b")[0]["launch"] == "decode_attention"


@slow
def test_a_tiling_that_never_ran_is_a_gap_by_name(monkeypatch):
    monkeypatch.setattr(validation.Validation, "_run_real_sizes", lambda *_: None)
    gaps = zoo_core.validate("qwen3-14b").coverage.uncovered
    assert any("never launched with heads_per_body=8" in gap.what for gap in gaps)


def test_padding_that_writes_to_page_0(zoo, monkeypatch, tmp_path):
    padding = Executor.padding.fget
    monkeypatch.setattr(Executor, "padding", property(lambda e: replace(padding(e), pages=[0])))
    failure, _ = failure_of(zoo, synthetic_checkpoint(tmp_path, ONE_LAYER), "--twin", "engine")
    assert (failure["stage"], failure["twin"]) == ("generate", "engine")


def test_a_reused_page_that_answers_to_its_old_prefix(zoo, monkeypatch, tmp_path):
    right, wrong = "del self._pages[self._keys.pop(page)]", "self._keys.pop(page)"
    plant(monkeypatch, tmp_path, "zoo_runner.engine.pages:PagePool", right, wrong)
    folder = synthetic_checkpoint(tmp_path / "model", ONE_LAYER)
    assert "evicted" in failure_of(zoo, folder, "--twin", "engine")[0]["metric"]


@slow
@pytest.mark.parametrize(
    "edit",
    [
        ("decoding:Decoding", "if not (right and request.ready):", "if not request.ready:"),
        ("scheduler:Scheduler", "int(drafting)", "0"),
    ],
    ids=["a rejected draft's row is kept", "a page's key lacks the next token"],
)
def test_a_bug_in_drafting(zoo, monkeypatch, tmp_path, edit):
    config = TINY_V32 | {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    folder = synthetic_checkpoint(tmp_path / "model", config, speculative="mtp")
    plant(monkeypatch, tmp_path, f"zoo_runner.engine.{edit[0]}", *edit[1:])
    failure, _ = failure_of(zoo, folder, "--twin", "engine", "--speculative", "mtp")
    assert failure["stage"] == "generate"


@slow
def test_a_window_that_starts_a_layer_late(zoo, monkeypatch, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 600, "max_window_layers": 2}
    folder = synthetic_checkpoint(
        tmp_path / "model", TINY_QWEN3 | window | {"num_hidden_layers": 4}
    )
    right, wrong = ">= self.max_window_layers", "> self.max_window_layers"
    plant(monkeypatch, tmp_path, "zoo_qwen3.config:Qwen3Config", right, wrong)
    failure, _ = failure_of(zoo, folder)
    assert (failure["layer"], failure["stage"]) == (2, "attention")
    assert failure["position"] >= 600


def with_the_scale_from_the_width(monkeypatch, tmp_path):
    right = "PagedAttention(heads, spec,"
    wrong = f"{right} scale=(config.hidden_size / heads.query) ** -0.5,"
    plant(monkeypatch, tmp_path, "zoo_qwen3.model:Qwen3Attention", right, wrong)


def test_a_softmax_scale_from_the_wrong_sizes(zoo, monkeypatch, tmp_path):
    with_the_scale_from_the_width(monkeypatch, tmp_path)
    failure, _ = failure_of(zoo, "qwen3-0.6b", "--twin", "logic", "--only", "0:attention")
    assert failure["looks_like"] == "logic"


@pytest.mark.parametrize("name", ["qwen3-0.6b", "qwen3-30b-a3b", "qwen3.5-4b", "gpt-oss-20b"])
def test_a_twin_has_no_coincidence_of_its_own(name):
    source = resolve(name)
    twin = twin_network(source, Network(source.plugin, source.config, Build(), Emu()), LOGIC)
    assert coincidences(flattened(twin.spec.config), flattened(source.config)) == set()


def test_a_noisy_row_does_not_hide_that_scale(monkeypatch, tmp_path):
    folder = save_checkpoint(tmp_path / "model", ONE_LAYER, hidden_size=112)
    edit_tensors(folder, lambda t: t["model.layers.0.self_attn.q_norm.weight"].mul_(10))
    assert zoo_core.validate(folder, prompt_len=130).verdict == "pass"
    with_the_scale_from_the_width(monkeypatch, tmp_path)
    assert zoo_core.validate(folder, prompt_len=130).first_failure.stage == "attention"


@slow
@pytest.mark.parametrize(
    ("config", "edit"),
    [
        (
            ONE_LAYER | {"max_position_embeddings": 2**17},
            ("zoo_core.ops.rope:rope_angles", "[step.positions]", "[step.positions % 2**16]"),
        ),
        (
            TINY_QWEN3_MOE | {"num_hidden_layers": 1, "num_experts": 64},
            (
                "zoo_core.ops.expert_matmuls:_blocks",
                "0, counts[0, expert],",
                "0, counts[0, expert].min(384),",
            ),
        ),
    ],
    ids=["a late position", "a crowded expert"],
)
def test_what_is_right_only_below_some_size(zoo, monkeypatch, tmp_path, config, edit):
    folder = synthetic_checkpoint(tmp_path / "model", config)
    plant(monkeypatch, tmp_path, *edit)
    assert zoo_core.validate(folder, **SHORT).verdict == "pass"
    assert failure_of(zoo, folder)[0]


@slow
def test_a_window_that_loses_its_oldest_key_at_a_pages_edge(zoo, monkeypatch, tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 500, "max_window_layers": 0}
    window["max_position_embeddings"] = 2048
    folder = synthetic_checkpoint(tmp_path / "model", ONE_LAYER | window)
    edit = "position + 1 - window", "position + 2 - window"
    plant(monkeypatch, tmp_path, "zoo_core.ops.attention:_first_key", *edit)
    failure, _ = failure_of(zoo, folder)
    assert (failure["twin"], failure["position"]) == ("logic", 500 + 126)


def test_a_slot_that_is_right_only_in_a_low_page(zoo, monkeypatch, tmp_path):
    folder, right = synthetic_checkpoint(tmp_path, ONE_LAYER), Step.slot_mapping.fget
    monkeypatch.setattr(Step, "slot_mapping", property(lambda step: right(step) % 2**24))
    assert zoo_core.validate(folder, **SHORT).verdict == "pass"
    assert failure_of(zoo, folder)[0]["stage"] == "tables"


def test_the_pass_says_how_much_ran_in_int8(zoo, monkeypatch, tmp_path):
    folder = save_checkpoint(tmp_path, TINY_QWEN3_MOE, num_hidden_layers=1)
    command = "run", folder, "--validate", "--quantization=w8a8", "--prompt-len=9"
    assert "99% of the layers' weights in INT8" in zoo(*command)[1].splitlines()[-1]
    monkeypatch.setattr("zoo_core.layers.experts.default_method", lambda _: QuantMethod())
    assert "33% of the layers' weights in INT8" in zoo(*command)[1].splitlines()[-1]


EPSILON = """
from dataclasses import replace
from zoo_core.ops import norm, op

@op
def rms_norm(width, eps, dtype):
    return replace(norm.rms_norm(width, 10 * eps, dtype).op)
"""


def test_an_override_with_a_wrong_epsilon_is_named_though_its_naive_version_shares_it(
    zoo, tiny, tmp_path
):
    (tmp_path / "mine.py").write_text(EPSILON)
    override, dump = f"rms_norm={tmp_path / 'mine.py'}:rms_norm", tmp_path / "dump"
    options = "--only", "0:attention", "--override", override, "--dump", dump
    failure, report = failure_of(zoo, tiny, *options)
    assert (failure["twin"], report["wrong_op"]["kernel"]) == ("logic", "norm")
    assert zoo_core.relaunch(dump)


@slow
def test_a_cast_that_truncates_is_logic_in_layer_0(zoo, tiny, monkeypatch, tmp_path):
    right = "DT_INT32, pypto.CastMode.CAST_RINT"
    plant(monkeypatch, tmp_path, "zoo_core.ops.int8:_to_int8", right, right[:-4] + "TRUNC")
    failure, report = failure_of(zoo, tiny, "--quantization", "w8a8")
    assert (failure["layer"], failure["looks_like"]) == (0, "logic")
    assert report["wrong_op"]["kernel"] == "qkv_proj_quantize"


def test_ranks_round_their_own_shards_and_so_does_the_reference():
    row = torch.tensor([[127.0, 0.4, 1.27, 0.013]])
    assert through_int8(row).tolist() == [[127, 0, 1, 0]]
    torch.testing.assert_close(through_int8(row, 2), torch.tensor([[127, 0, 1.27, 0.01]]))


@slow
def test_the_w8a8_twin_is_exact_on_two_ranks(tiny):
    report = zoo_core.validate(tiny, quantization="w8a8", tensor_parallel_size=2, twin="w8a8")
    assert report.verdict == "pass", report.first_failure
