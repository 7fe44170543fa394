import json

import pytest
import torch
from support.checkpoints import TINY_QWEN3

from zoo_ascend.platforms import Emu, Sim
from zoo_core.errors import ZooError
from zoo_core.ops.linear import linear
from zoo_core.ops.norm import rms_norm
from zoo_core.plugin import Ranks
from zoo_runner.execution import fusion
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, dry_network
from zoo_runner.execution.launcher import BoundKernels
from zoo_runner.execution.recorder import launches_in
from zoo_runner.execution.source import resolve
from zoo_runner.execution.tiles import Tiles, TilingKey, tiles_file
from zoo_runner.testing.checkpoints import synthetic_checkpoint

FP32 = torch.float32
X, SCALE, WEIGHT = torch.randn(5, 64), torch.randn(1, 64), torch.randn(64, 64)


def staged(between, platform=None):
    """norm, `between`, projection. Returns the result, and the ops of each launch."""
    kernels = {"norm": rms_norm(64, 1e-6, FP32), "proj": linear(64, 64, FP32)}
    launch = BoundKernels(kernels, platform or Emu())
    events = []
    with launch.fused_stages(True), launch.recorder.recording(events.append), launch.stage("s"):
        y = launch("proj", between(launch("norm", X, SCALE)), WEIGHT)
    return y, [[name for name, _ in fusion.parts_of(*one)] for one in launches_in(events)]


def doubled_across_ranks(x):
    return Ranks(0, 2, lambda tensor, how: tensor.mul_(2)).sum(x)


@pytest.mark.parametrize(
    ("between", "launches"),
    [
        (lambda x: x, [["norm", "proj"]]),
        (lambda x: x.view(5, 2, 32).flatten(1)[1:].contiguous(), [["norm", "proj"]]),
        (lambda x: (SCALE + 1, x)[1], [["norm", "proj"]]),
        (lambda x: x * 2, [["norm"], ["proj"]]),
        (lambda x: x[[4, 0]], [["norm"], ["proj"]]),
        (lambda x: torch.tensor(x.tolist()), [["norm"], ["proj"]]),
        (lambda x: x.T.contiguous().T.contiguous(), [["norm"], ["proj"]]),
        (doubled_across_ranks, [["norm"], ["proj"]]),
    ],
)
def test_a_stage_is_one_launch_unless_torch_needs_a_value_within_it(between, launches):
    y, made = staged(between)
    assert made == launches
    expected = between(torch.rms_norm(X, [64], SCALE[0], 1e-6)) @ WEIGHT.T
    torch.testing.assert_close(y, expected, atol=1e-4, rtol=1e-4)


def test_an_input_is_not_overwritten_before_its_launch():
    x, launch = X.clone(), BoundKernels({"proj": linear(64, 64, FP32)}, Emu())
    with launch.fused_stages(True), launch.stage("a stage"):
        y = launch("proj", x, WEIGHT)
        x.zero_()
    torch.testing.assert_close(y, X @ WEIGHT.T)


@pytest.mark.slow
def test_a_fused_kernel_agrees_with_sim():
    torch.testing.assert_close(staged(lambda x: x, Sim())[0], staged(lambda x: x)[0])


@pytest.mark.parametrize(
    ("model", "quantization"),
    [
        ("qwen3-14b", None),
        pytest.param("qwen3-14b", "w8a8", marks=pytest.mark.slow),
        *(
            pytest.param(model, "w8a8", marks=pytest.mark.slow)
            for model in ("qwen3-32b", "qwen3.5-4b")
        ),
    ],
)
def test_a_dense_decode_layer_is_one_launch(model, quantization):
    network = dry_network(resolve(model), Build(quantization=quantization))
    step = DryStep(network, "decode", 16, 2100, fused=True)
    for first, *_ in network.layers_by_kind().values():
        assert [name for name, _ in step.layer(first)] == ["attention+mlp"]


@pytest.mark.parametrize("quantization", [None, "w8a8"])
def test_only_the_sums_of_the_ranks_cut_a_layer(quantization):
    build = Build(quantization=quantization, tensor_parallel_size=2)
    step = DryStep(dry_network(resolve("qwen3-8b"), build), "decode", 1, 200, fused=True)
    step.take_collectives()
    assert [name for name, _ in step.layer(0)] == ["attention", "mlp"]
    assert [collective.op for collective in step.take_collectives()] == ["sum", "sum"]


def test_a_routing_table_is_written_in_one_launch_and_steers_the_next():
    network = dry_network(resolve("qwen3-30b-a3b"), Build())
    layer = DryStep(network, "decode", 16, 200, fused=True).layer(0)
    routing, experts = ([c.signature.name for _, c in fusion.parts_of(*one)] for one in layer)
    assert (routing[-1], experts[0]) == ("sort_by_expert", "dispatch")


def test_a_fused_stage_that_runs_its_ops_out_of_order_fails_the_validation(
    zoo, tmp_path, monkeypatch
):
    monkeypatch.setattr("zoo_runner.validation.judging.comparison.Comparison.run", lambda *_: [])
    monkeypatch.setattr(fusion, "_stitches", lambda ops, _: (range(len(ops), 0, -1), set()))
    folder = synthetic_checkpoint(tmp_path, {**TINY_QWEN3, "max_position_embeddings": 256})
    status, out, _ = zoo("run", folder, "--validate", "--twin", "logic", "--json")
    assert status == 1
    assert json.loads(out)["first_failure"]["metric"] == "fused against op by op"


def test_shipped_tiles_reach_the_launches_of_their_height_alone(tmp_path):
    kernel, file = linear(64, 300, FP32), tmp_path / "tiles.json"
    file.write_text(Tiles({TilingKey.of(kernel, 100): {"task_columns": 128}}).to_json())
    launch = BoundKernels({"proj": kernel}, Emu(), Tiles.read(file))
    weight = torch.randn(300, 64)
    for x, columns in ((X, None), (torch.randn(70, 64), 128)):
        with launch.recorder.recording((events := []).append):
            torch.testing.assert_close(launch("proj", x, weight), x @ weight.T)
        assert launches_in(events)[0][1].kernel.op.sizes["task_columns"] == columns
    stale = Tiles({TilingKey.of(kernel, 1): {"task_columns": 7}})
    assert stale.applied_to(kernel, 1) is kernel
    file.write_text('{"format_version": 3, "tiles": []}')
    with pytest.raises(ZooError, match=r"tiles\.json: format_version"):
        Tiles.read(file)


def test_every_tiling_that_a_plugin_ships_is_launched():
    """An entry that no longer fits its op would be passed over in silence."""
    used = {}
    for model, ranks in [("qwen3-14b", 1), ("qwen3-32b", 1), ("qwen3-32b", 4)]:
        network = dry_network(resolve(model), Build(tensor_parallel_size=ranks))
        for shape in [("decode", 1, 9), ("decode", 64, 9), ("prefill", 1, 128)]:
            for _, call in DryStep(network, *shape).layer(3):
                used[TilingKey.of(call.kernel, len(call.tensors[0]))] = call.kernel.op.sizes
    shipped = network.launch.tiles.by_case
    assert shipped
    assert all(tiling.items() <= used[case].items() for case, tiling in shipped.items())


@pytest.mark.slow
def test_tune_writes_a_quicker_tiling_that_validates(zoo, tmp_path):
    config = {**TINY_QWEN3, "num_hidden_layers": 1, "hidden_size": 512, "intermediate_size": 8192}
    folder, file = synthetic_checkpoint(tmp_path, config), tmp_path / "tiles.json"
    status, out, _ = zoo("tune", folder, "--kernel", "mlp_swiglu", "--output", file, "--json")
    assert status == 0
    better = [found for found in json.loads(out)["kernels"] if found["tiling"]]
    assert better
    assert all(found["after"] < found["before"] for found in better)
    shipped = Tiles.read(tiles_file(resolve(folder).plugin)).by_case
    assert Tiles.read(file).by_case == shipped | {
        TilingKey(**f["case"]): f["tiling"] for f in better
    }
    assert "mlp_swiglu" in zoo("tune", folder, "--kernel", "norm", "--output", file)[2]
