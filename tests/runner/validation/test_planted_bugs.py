"""Each bug must make `--validate` exit 1, and be placed in its layer and stage."""

import pytest
from support.bugs import first_failure, misread, plant

OPS = "zoo_core.ops"
# name: (what is edited, right, wrong), (the first wrong layer, stage, position)
BUGS = {
    "RoPE tables for adjacent pairs": (
        (
            f"{OPS}.rope:_table",
            "torch.cat([cos, cos, -sin, sin], dim=-1)",
            "torch.cat([torch.stack(t, -1).flatten(1) for t in [(cos, cos), (-sin, sin)]], -1)",
        ),
        (0, "attention", 1),
    ),
    "RoPE halves swapped after the first row": (
        (f"{OPS}.rope:_table", "-sin, sin]", "sin, -sin]"),
        (0, "attention", 1),
    ),
    "no q/k norm": (
        (
            "zoo_qwen3.kernels.qk_norm_rope:qk_norm_rope",
            "rms_normalize(x, eps) * weights",
            "x",
        ),
        (0, "attention", 1),
    ),
    "a mask off by one": (
        (f"{OPS}.attention:causal_mask", "keys <= ", "keys - 1 <= "),
        (0, "attention", 0),
    ),
    "the wrong KV head": (
        (f"{OPS}.attention:prefill_attention", "head // group", "head % kv_heads"),
        (0, "attention", 0),
    ),
    "a stale page": (
        (f"{OPS}.kv_cache:read_pages", ".min(last_page)", ".min((last_page - 1).max(0))"),
        (0, "attention", 128),
    ),
    "decode misses its own token": (
        (f"{OPS}.attention:decode_attention", "position + 1 - start", "position - start"),
        (0, "attention", 5),
    ),
    "a softmax that forgets earlier tiles": (
        (
            f"{OPS}.attention:OnlineSoftmax",
            "mix * new + self._carried(self._mix) * old",
            "mix * 1.0",
        ),
        (0, "attention", 464),  # the first token of the query tile that holds position 512
    ),
    "up in place of gate": (
        (f"{OPS}.linear:swiglu", "project(rows, gate,", "project(rows, up,"),
        (0, "mlp", 0),
    ),
    "a ragged tile left unwritten": (
        (f"{OPS}.linear:swiglu", "x.shape[0], tile_rows", "x.shape[0] - 1, tile_rows"),
        (0, "mlp", 523),
    ),
    "the greedy pick takes the worst": (
        (f"{OPS}.vocabulary:_first_maximum", "pypto.amax", "pypto.amin"),
        (None, "pick", 0),
    ),
}
SLOW_BUGS = {
    "RoPE tables for adjacent pairs",
    "RoPE halves swapped after the first row",
    "a stale page",
    "a softmax that forgets earlier tiles",
}


@pytest.mark.parametrize(
    "bug", [pytest.param(bug, marks=pytest.mark.slow) if bug in SLOW_BUGS else bug for bug in BUGS]
)
def test_a_planted_bug_is_named(zoo, tiny, platform, monkeypatch, tmp_path, bug):
    import zoo_qwen3.model  # noqa: F401  (so that its imports are patched too)

    edit, expected = BUGS[bug]
    plant(monkeypatch, tmp_path, *edit)
    layer, stage, position = expected
    sizes = ("--layers", 1, "--prompt-len", 520 if position > 128 else 130)
    failure = first_failure(zoo, tiny, *sizes, "--platform", platform)
    assert (failure["layer"], failure["stage"], failure["position"]) == (layer, stage, position)


@pytest.mark.parametrize(
    ("right", "wrong", "expected"),
    [("1.post", "0.post", (1, "mlp")), ("lm_head", "model.embed_tokens", (None, "head"))],
)
def test_a_tensor_loaded_in_place_of_another(zoo, tiny, monkeypatch, right, wrong, expected):
    misread(monkeypatch, right, wrong)
    failure = first_failure(zoo, tiny, "--prompt-len", 9)
    assert (failure["layer"], failure["stage"], failure["position"]) == (*expected, 0)


def test_a_fault_in_a_kernel_is_a_failure_with_its_line(zoo, tiny, monkeypatch, tmp_path):
    plant(monkeypatch, tmp_path, f"{OPS}.kv_cache:read_pages", "page * page_rows", "page * 1280")
    status, out, _ = zoo("run", tiny, "--validate", "--prompt-len", 9, "--platform", "emu")
    assert status == 1
    assert "FAIL: first wrong at layer 0, stage attention: kernel prefill_attention" in out
    assert "planted_read_pages.py:" in out
