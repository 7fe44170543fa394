"""From a wrong stage to the one op that is wrong, in every family."""

import pytest
import torch
from support.bugs import misread, plant
from support.checkpoints import TINY_QWEN3, save_published
from support.deepseek import TINY_V4, TINY_V32

import zoo_core
from zoo_runner.validation.judging.naive import difference

LLAMA = {**TINY_QWEN3, "model_type": "llama"}
DELTA_NET = {**TINY_QWEN3, "model_type": "qwen3_5_text", "linear_num_key_heads": 1}
DELTA_NET |= {"linear_num_value_heads": 2, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
MOE = {**TINY_V32, "first_k_dense_replace": 0}
# name: config, stage, (what is edited, right, wrong), the kernel to name
BUGS = {
    "qwen3": (
        TINY_QWEN3,
        "attention",
        ("zoo_qwen3.kernels.qk_norm_rope:qk_norm_rope", "* weights", "* weights * 2.0"),
        "qk_norm_rope",
    ),
    "llama": (
        LLAMA,
        "attention",
        ("zoo_core.ops.attention:decode_attention", "position + 1 - start", "position - start"),
        "decode_attention",
    ),
    "qwen3.5": (
        DELTA_NET,
        "attention",
        ("zoo_core.ops.activations:softplus", "pypto.maximum(x, 0.0)", "pypto.maximum(x, 0.5)"),
        "delta_gates",
    ),
    "deepseek-v3.2, in a choice": (
        MOE,
        "mlp",
        (
            "zoo_core.ops.routing:choose_experts",
            "chosen, -1, True",
            "chosen, -1, False",
        ),
        "choose_experts",
    ),
    "deepseek-v4": (
        TINY_V4,
        "attention",
        ("zoo_deepseek_v4.kernels.hyper:hyper_write", "* 2.0", "* 3.0"),
        "hyper_write",
    ),
}


def checkpoint(folder, config):
    return save_published(folder / "checkpoint", config, quantized=False, num_hidden_layers=1)


@pytest.mark.parametrize(
    "bug", ["qwen3", "llama", *(pytest.param(bug, marks=pytest.mark.slow) for bug in [*BUGS][2:])]
)
def test_the_failure_names_the_one_op(platform, monkeypatch, tmp_path, bug):
    config, stage, edit, kernel = BUGS[bug]
    folder = checkpoint(tmp_path, config)
    plant(monkeypatch, tmp_path, *edit)
    sizes = {"prompt_len": 9, "batch": 2, "decode_steps": 1, "only": f"0:{stage}"}
    report = zoo_core.validate(folder, None, platform, **sizes)
    assert report.wrong_op, report.warnings
    assert report.wrong_op.kernel.endswith(kernel)


def test_a_wrong_weight_accuses_no_op(tiny, monkeypatch):
    misread(monkeypatch, "1.post", "0.post")
    report = zoo_core.validate(tiny, prompt_len=9, only="1:mlp")
    assert (report.verdict, report.wrong_op) == ("fail", None)
    assert "look at the weights" in report.warnings[0]


def test_the_wrong_rows_and_columns_by_hand():
    expected = torch.ones(6, 2, 4)
    expected[5] = torch.nan  # never written, so never compared
    actual = torch.ones(6, 2, 4) + 1e-6
    assert difference(actual, expected).rows is None
    actual[1, 0, 2], actual[3, 1, 1] = 1.1, torch.nan
    found = difference(actual, expected)
    assert (found.rows, found.columns) == ([1, 3], [2, 5])
