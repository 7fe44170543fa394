"""The race checker, on kernels that are small enough to reason about."""

import inspect
import subprocess
import sys
from pathlib import Path

import pypto
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import racy, stand_in
from support.racy import ROWS, WIDTH, jit, matrices, matrix, row, table

import zoo_core
from zoo_ascend.graph.adapter.history import INSTALLED
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_ascend.graph.findings import KernelWarning
from zoo_ascend.races import launches
from zoo_ascend.races.regions import Region, overlaps

# 0.2.1 adds edges along a dynamic axis, and between most writes. It holds 1,024 bodies.
ORDERED_SINCE_9_1 = {
    racy.read_along_a_dynamic_axis,
    racy.read_of_a_dynamic_local,
    racy.write_after_write,
    racy.too_many_bodies_in_a_stitch,
}
ORDERED = {
    "9.0": set(),
    "9.1": {*ORDERED_SINCE_9_1, racy.iterations_that_write_one_row},
    "9.2": ORDERED_SINCE_9_1,
}


def marked(function, mark):
    lines, first = inspect.getsourcelines(function)
    found = [n for n, line in enumerate(lines, first) if f"# {mark}" in line]
    return f"{inspect.getfile(function)}:{found[0]}" if found else None


def races_of(kernel, arguments):
    return zoo_core.races(kernel, *arguments)


@pytest.mark.parametrize("case", racy.CASES)
def test_a_racy_kernel_is_refused_and_its_safe_twin_passes(case):
    assert races_of(*case(safe=True)) == []
    found = races_of(*case(safe=False))
    if case in ORDERED[INSTALLED]:
        assert found == []
        return
    (race,) = found
    assert (race.kind, race.tensor) == racy.CASES[case]
    assert race.first == marked(case, "first")
    assert race.second == (marked(case, "second") or race.first)
    assumes = case in (racy.read_at_an_offset_that_a_core_computes, racy.scatter_after_gather)
    assert bool(race.assumption) == assumes
    assert all(part in str(race) for part in (race.first, race.region, race.cure))


@pytest.mark.parametrize("safe", [True, False])
def test_the_parts_of_a_split_k_matmul_do_not_race_with_each_other(safe):
    def tensor(*shape, dtype=pypto.DT_FP16):
        return pypto.Tensor(list(shape), dtype)

    @jit
    def kernel(
        x: tensor(16, 1024), w: tensor(1024, 384), out: tensor(16, 384, dtype=pypto.DT_FP32)
    ):
        pypto.set_vec_tile_shapes(16, 384)
        pypto.set_cube_tile_shapes([16, 16], [128, 256], [256, 256], True)
        for _ in pypto.loop(1):
            out[0:, 0:] = pypto.matmul(x, w, pypto.DT_FP32) * 2.0
        for _ in pypto.loop(1, submit_before_loop=safe):
            x[0:, 0:] = pypto.full([16, 1024], 0.0, pypto.DT_FP16)

    x, w = torch.empty(16, 1024).half(), torch.empty(1024, 384).half()
    found = zoo_core.races(kernel, x, w, torch.empty(16, 384))
    assert [race.tensor for race in found] == ([] if safe else ["x"])


def test_static_shapes_need_no_barrier():
    assert races_of(*racy.read_along_a_dynamic_axis(safe=False, rows=ROWS)) == []


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_two_views_race_only_where_they_overlap(device):
    kernel, (x, _, _, out) = racy.two_arguments_on_one_buffer(safe=False)
    memory = torch.zeros(2 * ROWS, WIDTH, device=device)
    assert zoo_core.races(kernel, x, memory[:ROWS], memory[ROWS:], out) == []
    (race,) = zoo_core.races(kernel, x, memory[:ROWS], memory[ROWS - 1 : -1], out)
    assert race.region == f"[{ROWS - 1}:{ROWS}, 0:{WIDTH}]"


@pytest.mark.parametrize("shared", [None, (7, 19), (7, 3), (10, 19), (10, 3)])
def test_a_transpose_reads_and_writes_just_its_own_tiles(shared):
    def cube(*shape):
        return pypto.Tensor(shape, pypto.DT_FP32)

    @jit
    def kernel(x: cube(11, 20, 16), out: cube(16, 20, 11), last: cube(1, 16)):
        for _ in pypto.loop(1):
            pypto.set_vec_tile_shapes(8, 6, 16)
            out[:] = pypto.transpose(x, 0, 2)
        for _ in pypto.loop(1):
            pypto.set_vec_tile_shapes(1, 16)
            last[:] = pypto.full([1, 16], 1.0, pypto.DT_FP32)

    x = torch.zeros(11, 20, 16)
    last = x[shared][None] if shared else torch.zeros(1, 16)
    found = zoo_core.races(kernel, x, torch.zeros(16, 20, 11), last)
    assert [race.kind for race in found] == ["write after read"] * bool(shared)


@pytest.mark.skipif(SINCE_0_2_1, reason="it orders a write after a write")
def test_the_same_values_written_again_only_warn():
    @jit
    def kernel(x: matrix(), out: matrix(), first: matrix(1)):
        pypto.set_vec_tile_shapes(1, WIDTH)
        for i in pypto.loop(ROWS):
            if i < 3:
                out[i:, 0:] = row(x, i) * 2.0
            else:
                out[i:, 0:] = row(x, i) * 4.0
            first[0:, 0:] = row(x, 0) * 3.0

    with pytest.warns(KernelWarning, match="the same values"):
        assert zoo_core.races(kernel, *matrices(2), *matrices(1, 1)) == []


@pytest.mark.parametrize("same", [True, False])
def test_two_scatters_race_only_if_they_load_the_same_indices(same):
    @jit
    def kernel(x: matrix(), y: matrix(), at: table(), other: table(), a: matrix(32), b: matrix(32)):
        pypto.set_vec_tile_shapes(ROWS, WIDTH)
        for _ in pypto.loop(1):
            a.move(pypto.scatter_update(a, -2, at, x))
        for _ in pypto.loop(1):
            b.move(pypto.scatter_update(b, -2, at if same else other, y))

    at, (cache,) = torch.arange(2 * ROWS).int().view(2, 1, ROWS), matrices(1, 32)
    found = zoo_core.races(kernel, *matrices(2), *at, cache, cache)
    assert [race.kind for race in found] == ["write after write"] * same


def test_a_result_is_kept_by_the_content_of_the_graph(monkeypatch):
    assert races_of(*racy.write_after_read(safe=True)) == []
    compiled, compile_job = [], launches.compile_job
    monkeypatch.setattr(launches, "compile_job", lambda *a: compiled.append(a) or compile_job(*a))
    assert races_of(*racy.write_after_read(safe=True)) == []
    assert not compiled


@st.composite
def regions(draw):
    shape = draw(st.sampled_from([(6, 4), (3, 8), (2, 3, 4), (24,)]))
    start = [draw(st.integers(0, size - 1)) for size in shape]
    stop = [draw(st.integers(at + 1, size)) for at, size in zip(start, shape, strict=True)]
    address, itemsize = draw(st.sampled_from([0, 8, 40])), draw(st.sampled_from([2, 4]))
    return Region(address, itemsize, shape, tuple(start), tuple(stop))


@given(st.lists(regions(), min_size=2, max_size=12))
def test_regions_overlap_if_they_share_a_byte(drawn):
    def bytes_of(region):
        elements = torch.arange(24).view(region.shape)[tuple(map(slice, region.start, region.stop))]
        starts = (region.address + region.itemsize * elements).flatten().tolist()
        return {start + n for start in starts for n in range(region.itemsize)}

    sets, every = list(map(bytes_of, drawn)), range(len(drawn))
    assert set(overlaps(drawn, every)) == {
        (a, b) for a in every for b in every if sets[a] & sets[b]
    }


def test_zoo_exec_stops_at_a_race_in_a_new_process(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import sys; sys.path.append({str(Path(racy.__file__).parent)!r}); import racy\n"
        "for safe in (True, False):\n"
        "    kernel, arguments = racy.two_arguments_on_one_buffer(safe)\n"
        "    x, shared, _, out = (tensor.npu() for tensor in arguments)\n"
        "    kernel(x, shared, shared, out)\n"
        "    print('ran', safe)\n"
    )
    command = [sys.executable, "-m", "zoo_core", "exec", "--checks", script]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert (ran.returncode, ran.stdout) == (1, "ran True\n")
    for mark in ("first", "second"):
        assert marked(racy.two_arguments_on_one_buffer, mark) in ran.stderr


FUNCTION_FORM = """\
import sys, pypto, torch
x, out = pypto.tensor([8, 64], pypto.DT_FP32, "x"), pypto.tensor([8, 64], pypto.DT_FP32, "out")
with pypto.function("main", x, out):
    pypto.set_vec_tile_shapes(1, 64)
    for i in pypto.loop(8):
        pypto.assemble(pypto.view(x, [1, 64], [i, 0]) * 2.0, [i, 0], out)
    for i in pypto.loop(2, submit_before_loop=sys.argv[1] == "safe"):
        pypto.assemble(pypto.view(x, [1, 64], [i, 0]) * 3.0, [i, 0], out)
tensors = torch.ones(8, 64), torch.empty(8, 64)
pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, tensors))
print(tensors[1].sum().item())
"""


@pytest.mark.skipif(SINCE_0_2_1, reason="it orders a write after a write")
def test_a_pypto_function_block_is_checked_and_timed(tmp_path):
    (script := tmp_path / "block.py").write_text(FUNCTION_FORM)
    status, out, err = stand_in.zoo_exec("--checks", "--profile", script, "safe")
    assert (status, out.splitlines()[0]) == (0, "1152.0"), err
    assert out.splitlines()[-1].split()[0] == "main"
    status, _, err = stand_in.zoo_exec("--checks", script, "racy")
    assert status == 1
    assert f"{script}:6 writes out[" in err
    assert f"{script}:8 writes it" in err
