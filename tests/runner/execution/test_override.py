import json

import pytest
from support.variants import save_variant

import zoo_core
from zoo_core import ZooError

SIZES = {"only": "0:mlp", "batch": 2, "prompt_len": 19, "decode_steps": 1}


def test_each_edit_gets_its_own_verdict(tiny, tmp_path):
    def verdict(op, gain):
        file = save_variant(tmp_path / "my: kernel.py", gain)
        return zoo_core.validate(tiny, override=f"{op}={file}:swiglu", **SIZES).verdict

    assert [verdict("mlp_swiglu", 1.0), verdict("swiglu", 1.5)] == ["pass", "fail"]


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
