import json

import pytest
from support.stand_in import on_the_stand_in
from support.variants import save_variant

import zoo_core
from zoo_core import ZooError
from zoo_runner.choice import choose
from zoo_runner.execution.dry_run import DryStep, dry_network
from zoo_runner.execution.fusion import parts_of
from zoo_runner.execution.launcher import Observer

SIZES = {"only": "0:mlp", "batch": 2, "prompt_len": 19, "decode_steps": 1}


def test_each_edit_gets_its_own_verdict(tiny, tmp_path):
    def verdict(op, gain):
        file = save_variant(tmp_path / "my: kernel.py", gain)
        return zoo_core.validate(tiny, override=f"{op}={file}:swiglu", **SIZES).verdict

    assert [verdict("mlp_swiglu", 1.0), verdict("swiglu", 1.5)] == ["pass", "fail"]


COPY = """
from dataclasses import replace
from zoo_core.ops import linear, op

@op
def swiglu(inputs, outputs, dtype):
    return replace(linear.swiglu(inputs, outputs, dtype).op)
"""


def test_a_variant_may_copy_an_op_without_taking_its_tilings(tiny, tmp_path):
    (file := tmp_path / "copied.py").write_text(COPY)
    assert zoo_core.validate(tiny, override=f"swiglu={file}:swiglu", **SIZES).verdict == "pass"


def test_the_profile_is_the_variants_and_names_it(zoo, tiny, tmp_path):
    text = f"mlp_swiglu={save_variant(tmp_path / 'mine.py')}:swiglu"
    step = json.loads(
        zoo("profile", tiny, "--kernel", "mlp_swiglu", "--override", text, "--json")[1]
    )
    (kernel,) = step["layers"][0]["kernels"]
    assert step["overrides"] == [text]
    assert kernel["source"].startswith(str(tmp_path / "mine.py"))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("swiglu", "takes OP=FILE.py:NAME"),
        ("swiglu=missing.py:swiglu", "cannot read .*missing.py: No such file"),
        ("swiglu=mine.py:other", "has no kernel or function named 'other'"),
        ("geglu=mine.py:swiglu", "no kernel or op named 'geglu'. Its kernels are .*mlp_swiglu"),
        ("swiglu=mine.py:broken", r"mine.py:\d+: ZeroDivisionError"),
        ("swiglu=mine.py:nothing", "returned NoneType, not a kernel"),
        ("swiglu=mine.py:too_wide", r"takes .*gate \[160, 96\].* the variant .*gate \[320, 96\]"),
        ("swiglu=mine.py:swiglu mlp_swiglu=mine.py:swiglu", "both replace kernel mlp_swiglu"),
    ],
)
def test_a_bad_override_names_its_cause(tiny, tmp_path, monkeypatch, texts, message):
    monkeypatch.chdir(save_variant(tmp_path / "mine.py").parent)
    with pytest.raises(ZooError, match=message):
        zoo_core.validate(tiny, override=texts.split(), **SIZES)


def test_other_ranks_cannot_have_the_variant(tiny):
    with pytest.raises(ZooError, match="needs one rank"):
        zoo_core.load(tiny, override="swiglu=mine.py:swiglu", tensor_parallel_size=2)


def assert_tripled_swiglu_fails(model, file, platform, prompt_len):
    def failure():
        sizes = SIZES | {"batch": 1, "prompt_len": prompt_len, "decode_steps": 0}
        report = zoo_core.validate(model, None, platform, override=f"swiglu={file}:swiglu", **sizes)
        return report.first_failure

    found = on_the_stand_in(failure) if platform == "npu" else failure()
    assert found.stage == "mlp"
    assert found.error == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("platform", ["emu", "npu"])
def test_a_tripled_swiglu_fails_when_its_stage_is_fused(tiny, tmp_path, monkeypatch, platform):
    monkeypatch.setattr("zoo_ascend.stand_in.launches._compile", lambda *_: None)
    monkeypatch.setattr(Observer, "fused", True)
    assert_tripled_swiglu_fails(tiny, save_variant(tmp_path / "mine.py", 3.0), platform, 19)


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["emu", "npu"])
def test_a_tripled_swiglu_fails_where_a_shipped_tiling_matches(tmp_path, monkeypatch, platform):
    """Qwen3-14B has one for over 64 rows. On the stand-in card, the stage is also fused."""
    monkeypatch.setattr("zoo_ascend.stand_in.launches._compile", lambda *_: None)
    file = save_variant(tmp_path / "mine.py", 3.0, depth=128)
    assert_tripled_swiglu_fails("qwen3-14b", file, platform, 70)


def test_an_override_is_launched_in_a_fused_and_tuned_model(tmp_path):
    file = save_variant(tmp_path / "mine.py")
    shipped, build, _ = choose("qwen3-14b")
    source, _, _ = choose("qwen3-14b", override=f"mlp_swiglu={file}:swiglu")

    def swiglu(source, fused):
        launches = DryStep(dry_network(source, build), "prefill", 1, 128, fused=fused).layer(0)
        return dict(part for launch in launches for part in parts_of(*launch))["mlp_swiglu"]

    original = dry_network(shipped, build).launch.kernels["mlp_swiglu"]
    assert swiglu(shipped, fused=False).kernel != original  # it is retiled
    for fused in (False, True):
        assert swiglu(source, fused).signature.source.startswith(str(file))
