"""An edge replaces a barrier only where `zoo tune --edges` cleared it."""

import json

import pytest
import torch
from support.checkpoints import TINY_QWEN3

import zoo_core
from zoo_ascend.graph.adapter.history import INSTALLED
from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import Emu
from zoo_core.ops.linear import linear
from zoo_core.ops.norm import rms_norm
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, dry_network
from zoo_runner.execution.fusion import FusionKey, fuse_stages, parts_of, possible_edges
from zoo_runner.execution.source import resolve
from zoo_runner.execution.tiles import Tiles
from zoo_runner.testing.checkpoints import synthetic_checkpoint

FP32, WIDTH = torch.float32, 2048
SCALE, WEIGHT = torch.randn(1, WIDTH), torch.randn(64, WIDTH)


def norm_and_projection(rows=16, epsilon=1e-6):
    x, normed = torch.randn(2, rows, WIDTH, generator=torch.Generator().manual_seed(0))
    normed, out = normed.clone(), torch.zeros(rows, 64)
    return [
        ("norm", Call.bind(rms_norm(WIDTH, epsilon, FP32), x, SCALE, normed)),
        ("proj", Call.bind(linear(WIDTH, 64, FP32), normed, WEIGHT, out, tile_rows=16)),
    ]


def fused(launches, edges):
    ((_, call),) = fuse_stages(["mlp", "mlp"], launches, edges)
    return call


def stitches(call):
    return [op.stitch for op in call.kernel.ops]


def test_an_edge_gives_the_same_result_in_one_stitch_with_no_race(tmp_path):
    file = tmp_path / "tiles.json"
    file.write_text(Tiles(edges={FusionKey.of("mlp", norm_and_projection()): [1]}).to_json())
    calls = [fused(norm_and_projection(), edges) for edges in ({}, Tiles.read(file).edges)]
    for call in calls:
        Emu().run(call)
    assert [*map(stitches, calls)] == [[0, 1], [0, 0]]
    assert calls[1].tensors[-1].equal(calls[0].tensors[-1])
    assert zoo_core.races(calls[1].kernel, *calls[1].tensors) == []
    versions = [
        json.loads(text)["format_version"] for text in (file.read_text(), Tiles().to_json())
    ]
    assert versions == [2, 1]


@pytest.mark.parametrize("change", [{"rows": 8}, {"epsilon": 1e-5}])
def test_other_rows_or_other_code_get_the_barrier_back(change):
    edges = {FusionKey.of("mlp", norm_and_projection()): [1]}
    assert stitches(fused(norm_and_projection(**change), edges)) == [0, 1]


def test_an_op_that_scatters_or_is_steered_keeps_its_barriers(tiny):
    network = dry_network(resolve(tiny), Build())
    (launch,) = DryStep(network, "decode", 4, 9, fused=True).layer(0)
    parts = parts_of(*launch)
    kept = {name for n, (name, _) in enumerate(parts) if n and n not in possible_edges(parts)}
    assert kept == {"write_cache", "decode_attention", "o_proj"}


@pytest.mark.skipif(INSTALLED != "9.0", reason="they were cleared with 0.2.0")
def test_the_shipped_edges_still_fit_their_ops():
    """After an edit of an op, run `zoo tune --edges` again."""
    network = dry_network(resolve("qwen3-14b"), Build(quantization="w8a8"))
    ((_, call),) = DryStep(network, "decode", 16, 3328, fused=True).layer(0)
    assert len(set(stitches(call))) < len(stitches(call))


@pytest.mark.slow
def test_tune_writes_the_edges_that_gain_and_refuses_those_that_race(zoo, tmp_path):
    folder = synthetic_checkpoint(tmp_path, {**TINY_QWEN3, "num_hidden_layers": 1})
    file = tmp_path / "tiles.json"
    status, out, _ = zoo("tune", folder, "--edges", 4, "--output", file, "--json")
    (launch,) = json.loads(out)["launches"]
    assert (status, launch["after"] < launch["before"]) == (0, True)
    assert launch["refused"] > 0 or INSTALLED != "9.0"
    assert Tiles.read(file).edges[FusionKey(**launch["key"])] == launch["edges"]
    assert "power of two" in zoo("tune", folder, "--edges", 24, "--output", file)[2]
