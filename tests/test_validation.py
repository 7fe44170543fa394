import json
from dataclasses import replace

import pytest
import torch
from support.checkpoints import edit_tensors, save_byte_tokenizer

import zoo_core
from zoo_core import reference as reference_package
from zoo_core.plugin.runner import Runner
from zoo_core.validation import metrics
from zoo_core.validation.workload import Workload, ragged_lengths

SHORT = {"prompt_len": 20, "batch": 2, "decode_steps": 2}


def test_a_pass_reports_what_ran(zoo, tiny, platform):
    status, out, _ = zoo("run", tiny, "--validate", "--json", "--layers", 1, "--platform", platform)
    report = json.loads(out)
    assert (status, report["verdict"], report["first_failure"]) == (0, "pass", None)
    assert (report["platform"], report["weights"]) == (platform, str(tiny))
    assert report["reductions"] == [{"key": "num_hidden_layers", "published": 2, "used": 1}]
    assert report["versions"]["pypto"] == "0.2.0"
    judged = [(c["layer"], c["stage"]) for c in report["checks"] if c["limit"] is not None]
    ends = [(None, "head"), (None, "pick")]
    assert judged == [(None, "embedding"), (0, "attention"), (0, "mlp"), *ends]
    assert {check["rows"] for check in report["checks"]} == {520 + 126 + 5 + 3 * 4, 133}


def test_weights_that_are_not_the_named_models_are_reported(tiny, platform):
    report = zoo_core.validate("qwen3-14b", tiny, platform, **SHORT)
    assert ("hidden_size", 5120, 96) in [(r.key, r.published, r.used) for r in report.reductions]


def test_a_tokenizer_brings_text_and_the_logit_gate(folder, platform):
    save_byte_tokenizer(folder)
    report = zoo_core.validate(folder, platform=platform, **SHORT)
    assert report.inputs.kind == "text"
    assert [c.limit for c in report.checks if c.stage == "logits"] == [0.2, 0.06, 0.2]


def test_a_validation_runs_on_sim(tiny):
    report = zoo_core.validate(tiny, None, "sim", "float32", layers=1, prompt_len=3, decode_steps=0)
    assert (report.verdict, report.platform) == ("pass", "sim")


def spoil_reference(monkeypatch, spoil):
    honest = reference_package.pre_norm_reference

    def spoilt(*arguments):
        reference = honest(*arguments)
        reference = replace(reference, layers=list(reference.layers))
        spoil(reference)
        return reference

    monkeypatch.setattr(reference_package, "pre_norm_reference", spoilt)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_reference_that_is_not_finite_fails(tiny, platform, monkeypatch, value):
    spoil_reference(monkeypatch, lambda r: r.layers[1]["mlp"].output[7, :1].fill_(value))
    failure = zoo_core.validate(tiny, platform=platform, **SHORT).first_failure
    assert (failure.layer, failure.stage, failure.position) == (1, "mlp", 7)
    assert failure.detail == "the reference has NaN or Inf"


@pytest.mark.parametrize(("value", "stage"), [(torch.nan, "mlp"), (0.0, "mlp")])
def test_nan_or_nothing_on_both_sides_fails(zoo, folder, platform, value, stage):
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.down_proj.weight"].fill_(value))
    status, out, _ = zoo("run", folder, "--validate", "--prompt-len", 9, "--json")
    failure = json.loads(out)["first_failure"]
    assert (status, failure["layer"], failure["stage"]) == (1, 1, stage)


@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_zero_or_nan_output_fails(tiny, platform, monkeypatch, factor):
    honest = Runner.logits
    monkeypatch.setattr(Runner, "logits", lambda *args, **kwargs: honest(*args, **kwargs) * factor)
    assert zoo_core.validate(tiny, platform=platform, **SHORT).first_failure.stage == "head"


def test_nothing_compared_is_never_a_pass(tiny, platform):
    report = zoo_core.validate(tiny, platform=platform, **SHORT)
    assert report.verdict == "pass"
    assert replace(report, checks=[]).verdict == "fail"
    assert replace(report, checks=[replace(report.checks[0], rows=0)]).verdict == "fail"
    assert replace(report, checks=[replace(c, limit=None) for c in report.checks]).verdict == "fail"


def test_metrics_by_hand():
    reference = torch.tensor([[3.0, 4.0], [0.0, 0.0], [0.0, 0.0]])
    ours = torch.tensor([[3.0, 4.5], [0.0, 0.0], [0.0, 1.0]])
    assert metrics.relative_l2(ours, reference).tolist() == pytest.approx([0.1, 0, torch.inf])
    assert metrics.regret(reference, torch.tensor([0, 1, 2])).tolist() == [1, 0, torch.inf]
    halves, thirds = torch.tensor([[0.0, 1e-9]]), torch.tensor([[1.0, 2.0]]).log()
    expected = torch.tensor([[4 / 3, 3 / 2]]).log()
    torch.testing.assert_close(metrics.top_logprob_differences(halves, thirds), expected)


@pytest.mark.parametrize(("batch", "longest", "steps"), [(1, 1, 0), (3, 520, 4), (9, 40, 2)])
def test_the_steps_cover_every_token_once(batch, longest, steps):
    sequences = [[0] * (length + steps) for length in ragged_lengths(batch, longest)]
    workload = Workload(sequences, steps, seed=0)
    rows = torch.cat([step.rows for step in workload.steps])
    assert len(sequences) == batch
    assert sorted(rows.tolist()) == list(range(sum(map(len, sequences))))
