import json

import pytest
import torch

from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.graph.recording import trace
from zoo_core.ops.linear import linear
from zoo_core.profiling.floor import least_work
from zoo_core.profiling.launches import DryStep, dry_network
from zoo_core.profiling.profiling import profile_kernel
from zoo_core.runtime.build import Build
from zoo_core.runtime.source import resolve


def test_the_floor_of_a_14b_decode_layer_is_its_weights_and_cache():
    step = DryStep(dry_network(resolve("qwen3-14b"), Build()), "decode", 16, 3328)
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
    assert (profile.tasks, profile.edges, profile.vector_utilisation) == (2, 0, 0)
    assert 0 < profile.cube_utilisation < 2 / 24
    assert profile.estimate_cycles == profile.model_cycles > 1405


def test_profile_with_its_files_and_an_earlier_run(zoo, tiny, tmp_path):
    arguments = ("profile", tiny, "--batch", 2, "--context", 130, "--platform", "emu")
    files = ("--trace", tmp_path / "trace", "--plot", tmp_path / "lanes.png")
    profile = json.loads(zoo(*arguments, *files, "--json")[1])
    (layer,), ends = profile["layers"], profile["ends"]
    kernels = layer["kernels"]
    assert "decode_attention" in [kernel["name"] for kernel in kernels]
    assert all(k["estimate_cycles"] >= k["floor_cycles"] > 0 for k in kernels)
    assert layer["estimate_cycles"] == sum(kernel["estimate_cycles"] for kernel in kernels)
    assert profile["step_cycles"] == 2 * layer["estimate_cycles"] + ends["estimate_cycles"]
    assert (tmp_path / "lanes.png").read_bytes().startswith(b"\x89PNG")
    (graph,) = tmp_path.glob("trace/*-decode_attention.dot")
    assert graph.read_text().count("->") == kernels[4]["edges"] > 0
    assert json.loads(graph.with_suffix(".perfetto.json").read_text())["traceEvents"]
    kernels[1]["estimate_cycles"] *= 2
    (tmp_path / "earlier.json").write_text(json.dumps(profile))
    out = zoo(*arguments, "--against", tmp_path / "earlier.json")[1]
    assert "Not measured on hardware" in out
    assert [line.split()[0] for line in out.splitlines() if "-50.0%" in line] == ["qkv_proj"]
    err = zoo(*arguments, "--stage", "prefill", "--against", tmp_path / "earlier.json")[2]
    assert "stage 'decode', not 'prefill'" in err


# Simulated cycles are deterministic. After making one of these faster, lower its figure.
RECORDED_CYCLES = {
    ("decode", 16, 3328, "o_proj"): 75_318,
    ("decode", 16, 3328, "norm"): 10_784,
    ("decode", 16, 3328, "write_cache"): 9_584,
    ("decode", 2, 3328, "decode_attention"): 186_452,
    ("prefill", 1, 128, "prefill_attention"): 109_243,
}


@pytest.mark.parametrize("case", RECORDED_CYCLES)
def test_no_kernel_gets_more_than_2_percent_slower(case):
    *shape, name = case
    step = DryStep(dry_network(resolve("qwen3-14b"), Build()), *shape)
    cycles = profile_kernel(name, dict(step.layer(0))[name]).estimate_cycles
    assert cycles <= 1.02 * RECORDED_CYCLES[case]


def test_dump_passes_keeps_graphs_and_overwrites_nothing(zoo, tiny, tmp_path, monkeypatch):
    from zoo_core.profiling import compiling

    every = compiling._distinct_calls
    monkeypatch.setattr(compiling, "_distinct_calls", lambda network: every(network)[:1])
    monkeypatch.chdir(tmp_path)
    assert zoo("run", tiny, "--compile-only", "--dump-passes", "my passes")[0] == 0
    assert list(tmp_path.glob("my passes/01-embedding-decode/Pass_*ExpandFunction/*.json"))
    status, _, err = zoo("run", tiny, "--compile-only", "--dump-passes", "my passes")
    assert status == 2
    assert "is not empty" in err
