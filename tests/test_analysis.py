import json

import pytest
import torch

from zoo_core.analysis.floor import least_work
from zoo_core.analysis.launches import DryStep, dry_network
from zoo_core.analysis.profiling import profile_kernel
from zoo_core.graph.call import Call
from zoo_core.graph.recording import trace
from zoo_core.ops.linear import linear
from zoo_core.source import resolve


def test_the_floor_of_a_14b_decode_layer_is_its_weights_and_cache():
    step = DryStep(dry_network(resolve("qwen3-14b"), "bfloat16"), "decode", 16, 3328)
    work = {name: least_work(trace(call), call.tensors) for name, call in step.layer(0)}
    cache, queries = 16 * 3328 * 2 * 1024 * 2, 16 * 5120 * 2
    assert work["decode_attention"].bytes == cache + 2 * queries
    assert work["decode_attention"].multiply_adds == 2 * 16 * 3328 * 5120
    assert work["mlp_swiglu"].bytes == 2 * (2 * 17408 * 5120 + 16 * 5120 + 16 * 17408)
    assert sum(w.bytes for w in work.values()) == pytest.approx(879e6, rel=0.01)


def test_bytes_moved_count_every_reload():
    x, weight = torch.zeros(16, 256).bfloat16(), torch.zeros(128, 256).bfloat16()
    call = Call.bind(linear(256, 128, torch.bfloat16), x, weight, torch.zeros(16, 128), 16)
    profile = profile_kernel("linear", call)
    once = x.nbytes + weight.nbytes + 16 * 128 * 4
    assert profile.bytes == once + x.nbytes  # two tasks of 64 columns each load x
    assert profile.floor_cycles == -(-once // 768)
    assert profile.estimate_cycles == profile.model_cycles > 1405


@pytest.mark.parametrize("stage", ["decode", "prefill"])
def test_profile(zoo, tiny, stage):
    arguments = ("profile", tiny, "--stage", stage, "--batch", 2, "--context", 130)
    (layer,) = json.loads(zoo(*arguments, "--json")[1])["layers"]
    kernels = layer["kernels"]
    assert f"{stage}_attention" in [kernel["name"] for kernel in kernels]
    assert all(k["estimate_cycles"] >= k["floor_cycles"] > 0 for k in kernels)
    assert layer["estimate_cycles"] == sum(kernel["estimate_cycles"] for kernel in kernels)
    if stage == "decode":
        assert "Not measured on hardware" in zoo(*arguments)[1]


def test_dump_passes_keeps_graphs_and_overwrites_nothing(zoo, tiny, tmp_path, monkeypatch):
    from zoo_core.analysis import compiling

    every = compiling._distinct_calls
    monkeypatch.setattr(compiling, "_distinct_calls", lambda network: every(network)[:1])
    monkeypatch.chdir(tmp_path)
    assert zoo("run", tiny, "--compile-only", "--dump-passes", "my passes")[0] == 0
    assert list(tmp_path.glob("my passes/01-embedding-decode/Pass_*ExpandFunction/*.json"))
    status, _, err = zoo("run", tiny, "--compile-only", "--dump-passes", "my passes")
    assert status == 2
    assert "is not empty" in err
