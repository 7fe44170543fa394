"""W8A8's kernels. Each plugin's conformance tests compare its W8A8 layers with transformers."""

import pytest
import torch
from support.bugs import first_failure, plant
from support.checkpoints import edit_json, save_published
from support.deepseek import TINY_V32
from support.kernels import launcher

import zoo_core
from zoo_ascend.lowering import compile_fully
from zoo_ascend.platforms import Emu
from zoo_core.ops import int8
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, dry_network
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.testing.calls import assert_sound, captured_calls

W8A8 = Build(quantization="w8a8")


def one_of_each_int8_kernel(calls):
    ops = ((call.kernel.op, call) for _, call in calls)
    return {
        (op.name, op.sizes.get("residual")): call
        for op, call in ops
        if op.sizes.get("int8") or op.name == "quantize_rows"
    }


def test_codes_and_scales_by_hand(platform):
    rows = torch.zeros(2, 32)
    rows[0, :5] = torch.tensor([254.0, -254, 1, 3, 101])  # halves go to the even code
    kernels = {
        "scales": int8.row_scales(32, rows.dtype),
        "codes": int8.per_token_quant(32, rows.dtype),
    }
    launch = launcher(kernels, platform)
    scales = launch("scales", rows)
    for codes, steps in (int8.quantized_weights(rows), (launch("codes", rows, scales), scales)):
        assert codes[:, :5].tolist() == [[127, -127, 0, 2, 50], [0] * 5]
        assert steps.flatten()[0] == 2


def test_every_kernel_agrees_with_sim_and_survives_lowering(tmp_path):
    source = resolve(
        save_published(tmp_path, TINY_V32, num_hidden_layers=1, first_k_dense_replace=0)
    )
    network = Network(source.plugin, source.config, W8A8, Emu())
    kernels = one_of_each_int8_kernel(captured_calls(network, tmp_path, [19, 3]))
    assert len(kernels) == 6
    for call in kernels.values():
        assert_sound(call)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "batch"), [("decode", 16), ("prefill", 1)])
def test_every_kernel_compiles_at_published_sizes(stage, batch):
    step = DryStep(dry_network(resolve("deepseek-v3.2"), W8A8), stage, batch, 512)
    kernels = one_of_each_int8_kernel(step.layer(3))
    assert len(kernels) == 6
    for call in kernels.values():
        compile_fully(call)


def test_a_neighbours_scale_is_named(zoo, tiny, platform, monkeypatch, tmp_path):
    plant(
        monkeypatch,
        tmp_path,
        "zoo_core.ops.int8:quantized_weights",
        "view(1, -1)",
        "view(1, -1).roll(1)",
    )
    arguments = ("--quantization", "w8a8", "--prompt-len", 9, "--platform", platform)
    failure = first_failure(zoo, tiny, *arguments)
    assert (failure["layer"], failure["stage"], failure["position"]) == (0, "attention", 0)


def test_a_scale_that_is_slightly_wrong_fails_on_the_twin(folder, monkeypatch, tmp_path):
    edit_json(folder / "config.json", max_position_embeddings=64)
    assert zoo_core.validate(folder, quantization="w8a8", twin="w8a8").verdict == "pass"
    edit = ("zoo_core.ops.linear:rescaled", "* token_scales", "* token_scales * 1.005")
    plant(monkeypatch, tmp_path, *edit)
    failure = zoo_core.validate(folder, quantization="w8a8", twin="w8a8").first_failure
    assert (failure.layer, failure.metric) == (0, "relative L2, median")
