"""`zoo profile`, `zoo_core.profile` and `zoo_core.compile`."""

import json
from pathlib import Path

import pytest
import torch
from support.checkpoints import TINY_QWEN3

import zoo_core
from zoo_ascend.graph.adapter.history import INSTALLED
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_core import ZooError
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryStep, dry_network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling import floor
from zoo_runner.profiling.floor import least_work
from zoo_runner.profiling.kernels import profile_calls

# isort: split
import pypto

F32, BF16, ANY = pypto.DT_FP32, pypto.DT_BF16, pypto.DYNAMIC
LAUNCH, BODY = 41 * 1800, 2520
RELEASED_PROFILE = Path(__file__).parents[2] / "data/profile-v1.json"


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128})
def two_products(
    x: pypto.Tensor([ANY, 2048], BF16),
    first: pypto.Tensor([6144, 2048], BF16),
    second: pypto.Tensor([6144, 2048], BF16),
    out: pypto.Tensor([ANY, 12288], F32),
    depth: int = 256,
):
    for row in pypto.loop(0, x.shape[0], 16):
        for column in pypto.loop(0, 6144, 256):
            pypto.set_cube_tile_shapes([16, 16], [64, depth], [256, 256])
            rows = pypto.view(x, [16, 2048], [row, 0])
            block = pypto.view(first, [256, 2048], [column, 0])
            out[row:, column:] = pypto.matmul(rows, block, F32, b_trans=True)
            block = pypto.view(second, [256, 2048], [column, 0])
            out[row:, 6144 + column :] = pypto.matmul(rows, block, F32, b_trans=True)


def products_of(rows):
    weights = [meta(6144, 2048)] * 2
    return meta(rows, 2048), *weights, meta(rows, 12288, dtype=torch.float32)


@pypto.frontend.jit()
def some_rows(
    x: pypto.Tensor([4, 16, 64], F32),
    count: pypto.Tensor([1], pypto.DT_INT32),
    out: pypto.Tensor([64, 64], F32),
):
    rows = pypto.reshape(x, [64, 64], inplace=True)
    for row in pypto.loop(0, count[0], 8):
        pypto.set_vec_tile_shapes(8, 64)
        out[row:, 0:] = pypto.view(rows, [8, 64], [row, 0]) * 2.0


def test_the_floor_of_a_14b_decode_layer_is_its_weights_and_cache():
    step = DryStep(dry_network(resolve("qwen3-14b"), Build()), "decode", 16, 3328)
    work = {name: least_work(trace(call), call.tensors) for name, call in step.layer(0)}
    cache, queries = 16 * 3328 * 2 * 1024 * 2, 16 * 5120 * 2
    assert work["decode_attention"].bytes == cache + 2 * queries
    # Two heads share a matmul, half of whose queries are zeros.
    assert work["decode_attention"].multiply_adds == 2 * (2 * 16 * 3328 * 5120)
    assert work["mlp_swiglu"].bytes == 2 * (2 * 17408 * 5120 + 16 * 5120 + 16 * 17408)
    assert sum(w.bytes for w in work.values()) == pytest.approx(879e6, rel=0.01)


def test_a_tile_is_a_first_touch_again_once_enough_other_data_has_passed(monkeypatch):
    call = Call.bind(two_products, *products_of(32))
    x, weight = call.tensors[:2]
    assert least_work(trace(call), call.tensors).first_touches["first"] == weight.nbytes
    monkeypatch.setattr(floor, "L2_REUSE_BYTES", weight.nbytes)
    work = least_work(trace(call), call.tensors)
    assert (work.first_touches["first"], work.first_touches["x"]) == (2 * weight.nbytes, x.nbytes)
    assert work.bytes == sum(tensor.nbytes for tensor in call.tensors)


def test_first_touches_come_from_memory_and_other_bytes_from_l2():
    calls = [Call.bind(two_products, *products_of(rows)) for rows in (16, 32, 16)]
    one, two, again = profile_calls([("products", call) for call in calls])
    once = sum(tensor.nbytes for tensor in calls[0].tensors)
    reloaded = one.bytes - once  # every task loads x
    assert reloaded == (one.tasks - 1) * 16 * 2048 * 2
    assert one.floor_cycles == -(-once // 768)
    assert one.memory_cycles == pytest.approx(once / 768 + reloaded / 2640, abs=1)
    assert one.estimate_cycles == LAUNCH + 24 * BODY + one.model_cycles
    assert one.memory_cycles < one.model_cycles < 1.1 * one.memory_cycles
    assert (one.stitches, one.vector_utilisation, one.warnings) == (1, 0, [])
    assert (two.tasks, two.bytes) == (2 * one.tasks, 2 * one.bytes)
    assert two.memory_cycles < 1.35 * one.memory_cycles
    assert again == one


@pytest.mark.skipif(INSTALLED == "9.1", reason="its runtime refuses an empty dynamic axis")
def test_a_launch_with_no_rows_costs_only_the_launch():
    none = zoo_core.profile(two_products, *products_of(0))
    assert (none.estimate_cycles, none.tasks, none.bound) == (LAUNCH, 0, "launch")


def test_a_tile_that_cannot_be_double_buffered_gets_a_warning():
    warnings = zoo_core.profile(two_products, *products_of(16), depth=512).warnings
    reason = "takes 272 KB, and L1 holds 512 KB, so it cannot be double-buffered"
    assert [w.startswith(__file__) and w.endswith(reason) for w in warnings] == [True, True]


def test_any_kernel_is_profiled_at_the_sizes_in_its_integers():
    x, out = torch.ones(4, 16, 64), torch.zeros(64, 64)
    profile = zoo_core.profile(some_rows, x, torch.tensor([24]).int(), out, cost_model=True)
    assert (profile.name, profile.tasks, profile.bytes) == ("some_rows", 3, 2 * 24 * 64 * 4)
    assert profile.floor_cycles == profile.bytes / 768
    assert profile.source.startswith(__file__)
    assert 1400 < profile.pypto_cycles < 20_000
    assert not out.any()
    with pytest.raises(ZooError, match="reads sizes or offsets from count"):
        zoo_core.profile(some_rows, x, meta(1, dtype=torch.int32), out)


def test_a_compile_reports_its_buffers_and_keeps_its_code(tmp_path):
    code = None if SINCE_0_2_1 else tmp_path / "my code"  # a build without CANN writes none
    compiled = zoo_core.compile(two_products, *products_of(16), dump_code=code)
    tiles = {"l0a": 16 * 64 * 2, "l0b": 64 * 256 * 2, "l0c": 16 * 256 * 4, "l1": 272 * 256 * 2}
    assert compiled.buffers["vector"] == 0
    for name, capacity in {"l0a": 64, "l0b": 64, "l0c": 128, "l1": 512}.items():
        assert tiles[name] <= compiled.buffers[name] <= capacity * 1024
    assert compiled.buffers["l0c"] == tiles["l0c"]
    assert not code or any("TMatmul" in file.read_text() for file in code.glob("*.cpp"))
    with pytest.raises(ZooError, match=r"test_analysis\.py:\d+: .* and L1 holds 512 KB"):
        zoo_core.compile(two_products, *products_of(16), depth=2048)


@pytest.fixture
def profile(zoo, tiny):
    def run(*arguments):
        return zoo("profile", tiny, "--platform", "emu", *arguments)

    return run


@pytest.mark.slow
def test_a_step_on_two_ranks_with_its_files(profile, tmp_path):
    files = ("--trace", tmp_path / "trace", "--plot", tmp_path / "lanes.png")
    sizes = ("--batch", 2, "--context", 130, "--tensor-parallel-size", 2)
    step = json.loads(profile(*sizes, *files, "--json")[1])
    (layer,), ends = step["layers"], step["ends"]
    kernels = layer["kernels"]
    assert all(k["estimate_cycles"] - LAUNCH >= k["floor_cycles"] > 0 for k in kernels)
    for cycles in ("estimate_cycles", "floor_cycles"):
        assert layer[cycles] == sum(item[cycles] for item in kernels + layer["collectives"])
    assert step["step_cycles"] == 2 * layer["estimate_cycles"] + ends["estimate_cycles"]
    assert step["step_launches"] == 2 * len(kernels) + len(ends["kernels"])
    assert step["host_microseconds"] == [165 * step["step_launches"], 210 * step["step_launches"]]
    all_reduce = {
        "op": "sum",
        "bytes": 768,
        "ranks": 2,
        "estimate_cycles": 19871,
        "floor_cycles": 8,
    }
    assert layer["collectives"] == [all_reduce] * 2
    assert (tmp_path / "lanes.png").read_bytes().startswith(b"\x89PNG")
    (attention,) = (kernel for kernel in kernels if kernel["name"] == "attention")
    (graph,) = tmp_path.glob("trace/*-attention.dot")
    assert graph.read_text().count("->") == attention["edges"] > 0
    events = json.loads(graph.with_suffix(".perfetto.json").read_text())["traceEvents"]
    assert sum(event["ph"] == "X" for event in events) == attention["tasks"]


def test_one_kernel_against_an_earlier_run(profile, tiny, tmp_path):
    arguments = ("--batch", 2, "--context", 130, "--kernel", "qkv_proj")
    step, file = json.loads(profile(*arguments, "--json")[1]), tmp_path / "earlier.json"
    (kernel,) = step["layers"][0]["kernels"]
    assert (kernel["name"], step["ends"]["kernels"], step["step_launches"]) == ("qkv_proj", [], 2)
    kernel["estimate_cycles"] *= 2
    file.write_text(json.dumps(step | {"model": f"{tiny}/."}))
    out = profile(*arguments, "--against", file)[1]
    assert "Not measured on hardware" in out
    assert "measure differs" not in out
    assert [row.split()[0] for row in out.splitlines() if "-50.0%" in row] == ["qkv_proj", "whole"]
    assert "Busy cycles of qkv_proj on each pipe" in out
    for released in (RELEASED_PROFILE, RELEASED_PROFILE.with_name("profile-v2.json")):
        file.write_text(json.dumps(json.loads(released.read_text()) | {"model": str(tiny)}))
        status, out, _ = profile(*arguments, "--against", file)
        assert (status, "measure differs" in out, " new" in out) == (0, True, False)


def test_a_later_prefill_chunk_also_reads_the_keys_before_it(profile):
    arguments = ("--stage", "prefill", "--context", 64, "--kernel", "prefill_attention", "--json")
    first, later = (json.loads(profile(*arguments, "--position", at)[1]) for at in (0, 512))
    needed = [step["layers"][0]["kernels"][0]["needed_bytes"] for step in (first, later)]
    row = 2 * TINY_QWEN3["num_key_value_heads"] * TINY_QWEN3["head_dim"] * 2
    assert (later["position"], later["context"]) == (512, 64)
    assert needed[1] - needed[0] == 512 * (row + 64 * 4)  # with a tile of the mask


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "qwen3-14b"}, "is a profile of qwen3-14b, not of"),
        ({"stage": "prefill"}, "stage 'prefill', not 'decode'"),
        ({"format_version": 4}, "written by a newer zoo"),
        ({"points": []}, "holds a sweep"),
        ({"layers": 3}, "was not written by `zoo profile --json`"),
    ],
)
def test_against_refuses_another_profile(profile, tiny, tmp_path, changes, message):
    saved = json.loads(RELEASED_PROFILE.read_text()) | {"model": str(tiny)} | changes
    (file := tmp_path / "earlier.json").write_text(json.dumps(saved))
    status, _, err = profile("--batch", 2, "--context", 130, "--against", file)
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--kernel", "prefill_attention"), "no kernel named 'prefill_attention'. It launches"),
        (("--batch", 10**20), "batch"),
        (("--position", 8), "--position is for --stage prefill"),
        (("--stage", "prefill", "--position", 1000, "--context", 25), "at most the model's 1,024"),
        (("--tensor-parallel-size", 3), "does not divide"),
    ],
)
def test_bad_options(profile, arguments, message):
    status, _, err = profile(*arguments)
    assert status == 2
    assert message in err


def test_a_sweep_covers_the_grid_as_far_as_the_context_goes(profile, tmp_path):
    arguments = ("--sweep", "--batch", 8, "--kernel", "norm")
    points = json.loads(profile(*arguments, "--json")[1])["points"]
    assert [(p["batch"], p["context"]) for p in points] == [(8, 200), (8, 1000), (8, 1024)]
    ratios = [p["layers"][0]["estimate_cycles"] / p["layers"][0]["floor_cycles"] for p in points]
    out = profile(*arguments, "--plot", tmp_path / "sweep.svg")[1]
    assert ["8", *(f"{ratio:.2f}x" for ratio in ratios)] in map(str.split, out.splitlines())
    assert f"Geometric mean {ratios[0]:.2f}x; worst {ratios[0]:.2f}x, at batch 8" in out
    assert "time over the floor" in (tmp_path / "sweep.svg").read_text()


def test_info_gives_each_kernels_source(zoo, tiny):
    info = json.loads(zoo("info", tiny, "--json")[1])
    assert list(info["kernel_sources"]) == info["kernels"]
    file, line = info["kernel_sources"]["decode_attention"].rsplit(":", 1)
    nearby = Path(file).read_text().splitlines()[int(line) - 1 :][:3]
    assert any(text.lstrip().startswith("def ") for text in nearby)


def test_dump_passes_keeps_graphs_and_overwrites_nothing(zoo, tiny, tmp_path, monkeypatch):
    from zoo_runner.profiling import compiling

    every = compiling._variants
    monkeypatch.setattr(compiling, "_other_steps", lambda _: [])
    monkeypatch.setattr(compiling, "_variants", lambda *given: every(*given)[:1])
    monkeypatch.chdir(tmp_path)
    assert zoo("run", tiny, "--compile-only", "--dump-passes", "my passes")[0] == 0
    assert list(tmp_path.glob("my passes/01-embedding-decode/**/Pass_*ExpandFunction/*.json"))
    status, _, err = zoo("run", tiny, "--compile-only", "--dump-passes", "my passes")
    assert status == 2
    assert "is not empty" in err
