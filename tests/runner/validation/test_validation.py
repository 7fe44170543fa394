import json
from dataclasses import replace
from importlib.metadata import version

import pytest
import torch
from support.checkpoints import (
    TINY_QWEN3,
    edit_tensors,
    random_ids,
    save_byte_tokenizer,
    save_checkpoint,
    transformers_logits,
)

import zoo_core
from zoo_core import reference as reference_package
from zoo_core.layers.vocabulary import Head
from zoo_runner.validation.cases.case import Case
from zoo_runner.validation.cases.edges import edge_workload
from zoo_runner.validation.cases.workload import prefill_then_decode, ragged_lengths
from zoo_runner.validation.expected.noise import LOOSEST_RELATIVE_LIMIT, Noise
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.report import Check

SHORT = {"prompt_len": 20, "batch": 2, "decode_steps": 2}


def test_a_pass_reports_what_ran(zoo, tiny, platform):
    status, out, _ = zoo("run", tiny, "--validate", "--json", "--layers", 1, "--platform", platform)
    report = json.loads(out)
    assert (status, report["verdict"], report["first_failure"]) == (0, "pass", None)
    assert (report["platform"], report["weights"]) == (platform, str(tiny))
    assert report["reductions"] == [{"key": "num_hidden_layers", "published": 2, "used": 1}]
    assert report["versions"]["pypto"] == version("pypto")
    judged = [(c["layer"], c["stage"]) for c in report["checks"] if c["limit"] is not None]
    ends = [(None, "head"), (None, "head"), (None, "pick")]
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


@pytest.mark.slow
def test_a_validation_runs_on_sim(tiny):
    report = zoo_core.validate(tiny, None, "sim", "float32", layers=1, prompt_len=3, decode_steps=0)
    assert (report.verdict, report.platform) == ("pass", "sim")


def spoil_reference(monkeypatch, spoil):
    honest = Case.run_transformers

    def spoilt(case, **options):
        reference = honest(case, **options)
        reference = replace(reference, layers=list(reference.layers))
        spoil(reference)
        return reference

    monkeypatch.setattr(Case, "run_transformers", spoilt)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_reference_that_is_not_finite_fails(tiny, platform, monkeypatch, value):
    spoil_reference(monkeypatch, lambda r: r.layers[1]["mlp"].output[7, :1].fill_(value))
    failure = zoo_core.validate(tiny, platform=platform, **SHORT).first_failure
    assert (failure.layer, failure.stage, failure.position) == (1, "mlp", 7)
    assert failure.detail == "the reference has NaN or Inf"


def test_a_stage_that_adds_nothing_passes_with_a_warning(zoo, folder, platform):
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.down_proj.weight"].zero_())
    status, out, _ = zoo("run", folder, "--validate", "--prompt-len", 9, "--platform", platform)
    assert status == 0
    assert "Layer 1's mlp adds nothing" in out
    assert "a stage that showed nothing" in out.splitlines()[-1]


def test_nan_on_both_sides_fails(zoo, folder, platform):
    edit_tensors(folder, lambda t: t["model.layers.1.mlp.down_proj.weight"].fill_(torch.nan))
    status, out, _ = zoo(
        "run", folder, "--validate", "--prompt-len", 9, "--json", "--platform", platform
    )
    failure = json.loads(out)["first_failure"]
    assert (status, failure["layer"], failure["stage"]) == (1, 1, "mlp")


@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_zero_or_nan_output_fails(tiny, platform, monkeypatch, factor):
    honest = Head.forward
    monkeypatch.setattr(Head, "forward", lambda *args, **kwargs: honest(*args, **kwargs) * factor)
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
    workload = prefill_then_decode(sequences, steps, seed=0)
    rows = torch.cat([step.rows for step in workload.steps()])
    assert len(sequences) == batch
    assert sorted(rows.tolist()) == list(range(sum(map(len, sequences))))


def test_only_a_stage_that_the_reference_lacks_is_an_error(zoo, tiny, monkeypatch):
    spoil_reference(monkeypatch, lambda reference: reference.layers[0].pop("mlp"))
    status, out, err = zoo("run", tiny, "--validate", "--prompt-len", 3, "--only", "0:mlp")
    assert (status, out) == (2, "")
    assert "['attention'] in the reference" in err


def test_no_name_can_start_a_line(zoo, folder, tmp_path):
    edit_tensors(folder, lambda t: t["model.layers.0.mlp.down_proj.weight"].fill_(torch.nan))
    folder = folder.rename(tmp_path / "x\nPASS: all is well\u2028PASS:")
    status, out, _ = zoo("run", folder, "--validate", "--prompt-len", 3, "--layers", 1)
    (folder / "config.json").unlink()
    printed = out + zoo("run", folder, "--validate")[2]
    assert status == 1
    assert [line for line in printed.splitlines() if line.startswith("PASS")] == []


def scaled(folder, factor, *endings):
    def scale(tensors):
        for name in tensors:
            if name.endswith(endings):
                tensors[name] *= factor

    edit_tensors(folder, scale)


def test_sharp_attention_passes_within_a_multiple_of_the_noise(zoo, folder, platform):
    scaled(folder, 30, "q_norm.weight")
    arguments = ("run", folder, "--validate", "--layers", 1, "--platform", platform)
    status, out, _ = zoo(*arguments, "--json")
    (attention,) = (check for check in json.loads(out)["checks"] if check["noise"])
    assert (status, attention["stage"]) == (0, "attention")
    assert 0.05 < attention["error"] < attention["limit"] == 2 * attention["noise"]


def test_large_logits_pass_the_gate_and_fp32(folder, platform):
    save_byte_tokenizer(folder)
    scaled(folder, 400, "lm_head.weight")
    for dtype in ("bfloat16", "float32"):
        report = zoo_core.validate(folder, None, platform, dtype, **SHORT)
        assert report.verdict == "pass", report.first_failure
        assert (report.checks[-1].noise is not None) == (dtype == "bfloat16")


@pytest.mark.parametrize(
    ("error", "noise", "limit", "looks_like"),
    [
        (0.06, 0.04, 0.08, None),
        (0.09, 0.04, 0.08, "rounding"),
        (0.06, 0.005, 0.05, "logic"),
        (0.9, 0.6, 0.5, "rounding"),  # however noisy, an output of zeros must not pass
    ],
)
def test_a_limit_with_noise_by_hand(error, noise, limit, looks_like):
    check = Check(layer=0, stage="mlp", metric="relative L2", error=error, limit=0.05, rows=1)
    judged = Noise(None, None, torch.bfloat16).allowing(check, noise, LOOSEST_RELATIVE_LIMIT)
    assert (judged.limit, judged.looks_like, judged.passed) == (limit, looks_like, not looks_like)


def test_the_default_run_covers_everything(tmp_path, platform):
    folder = save_checkpoint(tmp_path, max_position_embeddings=40960, num_hidden_layers=1)
    report = zoo_core.validate(folder, platform=platform)
    assert (report.verdict, report.warnings) == ("pass", [])
    assert report.inputs.prompt_lengths == [520, 126, 5]
    logic, precision = report.twins
    assert logic.sequences > 128
    assert min(logic.longest, precision.longest) > 2048
    assert {check.limit for check in report.checks if check.twin == "logic"} == {0, 2e-4}
    if platform == "emu":
        assert report.coverage.uncovered == []
        assert report.coverage.total > 50


def test_the_streamed_reference_keeps_an_embeddings_scale_and_biases(tmp_path):
    config = {**TINY_QWEN3, "model_type": "gemma3_text", "attention_bias": True}
    folder, tokens = save_checkpoint(tmp_path, config, tie_word_embeddings=True), random_ids(9)
    model = reference_package.streamed_model(reference_package.StoredTensors(folder), 2)
    streamed = reference_package.pre_norm_reference(model, [tokens])
    torch.testing.assert_close(streamed.logits, transformers_logits(folder, tokens))


@pytest.mark.parametrize("context", [64, 256, 1024, 3372])
def test_the_logic_workload_reaches_its_context_and_every_edge(context):
    workload = edge_workload(context, 1000, seed=0)
    steps = workload.steps()
    chunks = [chunk for step in steps for chunk in step.chunks]
    assert sorted(torch.cat([s.rows for s in steps]).tolist()) == [*range(len(workload.tokens))]
    assert max(chunk.end for chunk in chunks) == context
    assert {1, 2, 3, 16, 17} <= {len(chunk.token_ids) for chunk in chunks}
    decoded = {chunk.start for chunk in chunks if len(chunk.token_ids) == 1}
    assert {edge + d for edge in range(128, context - 428, 128) for d in (-1, 0)} <= decoded
    straddling = [c for c in chunks if c.start % 128 and c.start < 512 and c.end > 1024 + 128 - 37]
    assert straddling or context <= 1024
    texts = torch.tensor([token for text in workload.texts for token in text])
    for step in steps:
        assert texts[step.reference_rows].tolist() == [t for c in step.chunks for t in c.token_ids]
