"""Forms that other people's kernels take: the emulator gets them right, or refuses them by line."""

import inspect
import re

import numpy as np
import pytest
import torch
from support.op_cases import F16, F32, I8, I32, p

import zoo_core
from zoo_ascend.emu import merging
from zoo_ascend.graph.adapter.history import lacks
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_core import ZooError

jit, Tensor = p.frontend.jit, p.Tensor


def launch(kernel, *args, checks=True):
    zoo_core.launch(kernel, *args, platform="emu", checks=checks)


def line_of(kernel, text):
    """A pattern for the place of the kernel's line that holds `text`."""
    lines, first = inspect.getsourcelines(kernel._original_func)
    (offset,) = (i for i, line in enumerate(lines) if text in line)
    return re.escape(f"test_other_kernels.py:{first + offset}:")


def int8(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


@pytest.mark.parametrize(
    ("rows", "read_later"), [(p.STATIC, False), (p.STATIC, True), (p.DYNAMIC, False)]
)
def test_a_local_handed_over_by_an_in_place_reshape_is_the_output(rows, read_later):
    @jit()
    def kernel(x: Tensor([rows, 32], F32), out: Tensor([rows, 2, 32], F32), top: Tensor([], F32)):
        local = p.tensor([x.shape[0], 32], F32, "local")
        for row in p.loop(x.shape[0]):
            p.set_vec_tile_shapes(4, 32)
            local[row:, 0:] = p.view(x, [1, 32], [row, 0]) * 2.0
            out[:] = p.reshape(local, [x.shape[0] // 2, 2, 32], inplace=True)
        for _ in p.loop(1):
            p.set_vec_tile_shapes(4, 32)
            top[:] = p.view(local if read_later else x, [2, 32], [0, 0]) + 1.0

    x, out, top = torch.randn(6, 32), torch.zeros(3, 2, 32), torch.zeros(2, 32)
    launch(kernel, x, out, top)
    assert torch.equal(out, 2 * x.view(3, 2, 32))
    assert torch.equal(top, (1 + read_later) * x[:2] + 1)


@pytest.mark.parametrize("moved_to", ["cache", "reshape"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_cache_is_updated_through_its_in_place_reshape(moved_to, dtype):
    @jit()
    def kernel(rows: Tensor(), slots: Tensor(), cache: Tensor([p.DYNAMIC, 8, 1, 32])):
        p.set_vec_tile_shapes(4, 32)
        flat = p.reshape(cache, [cache.shape[0] * 8, 32], inplace=True)
        for first in p.loop(0, 6, 2):
            at, new = p.view(slots, [1, 2], [0, first]), p.view(rows, [2, 32], [first, 0])
            (cache if moved_to == "cache" else flat).move(p.scatter_update(flat, -2, at, new))

    rows, cache = int8(6, 32).to(dtype), int8(3, 8, 1, 32).to(dtype)
    slots, expected = torch.tensor([[21, 0, 9, 8, 23, 4]]), cache.clone()
    expected.view(-1, 32)[slots[0]] = rows
    launch(kernel, rows, slots, cache)
    assert torch.equal(cache, expected)
    assert trace(Call.bind(kernel, rows, slots, cache)).written_arguments() == [2]


def test_iterations_that_meet_through_an_alias_keep_their_order():
    @jit()
    def kernel(x: Tensor([4, 1, 32], F32)):
        p.set_vec_tile_shapes(1, 1, 32)
        flat = p.reshape(x, [4, 32], inplace=True)
        for row in p.loop(3):
            p.set_vec_tile_shapes(1, 32)
            doubled = p.view(flat, [1, 32], [row, 0], valid_shape=[1, 32]) * 2.0
            x[row + 1 :, 0:, 0:] = p.reshape(doubled, [1, 1, 32])

    x = torch.ones(4, 1, 32)
    launch(kernel, x)
    assert x[:, 0, 0].tolist() == [1, 2, 4, 8]


def test_int8_matmuls_with_split_k_and_with_scales():
    @jit()
    def kernel(
        a: Tensor([20, 96], I8),
        b: Tensor([96, 32], I8),
        bias: Tensor([1, 32], I32),
        scales: Tensor([1, 32], p.DT_UINT64),
        split: Tensor([20, 32], I32),
        scaled: Tensor([20, 32], F16),
        by_channel: Tensor([20, 32], F16),
    ):
        p.set_vec_tile_shapes(32, 32)
        p.set_cube_tile_shapes([32, 32], [32, 32], [32, 32])
        scaled[:] = p.matmul(a, b, F16, extend_params={"scale": 0.1, "relu_type": p.ReLuType.RELU})
        extras = {"scale_tensor": scales, "bias_tensor": bias}
        by_channel[:] = p.matmul(a, b, F16, extend_params=extras)
        p.set_cube_tile_shapes([32, 32], [32, 32], [32, 32], enable_split_k=True)
        split[:] = p.matmul(a, b, I32)

    a, b, bias, factors = int8(20, 96), int8(96, 32), int8(1, 32).int(), torch.randn(1, 32) / 16
    scales = factors.view(torch.uint32).to(torch.uint64)
    outputs = torch.zeros(20, 32).int(), *torch.zeros(2, 20, 32).half()
    launch(kernel, a, b, bias, scales, *outputs)
    product = a.int() @ b.int()
    fractions, exponents = torch.frexp(factors)
    with_10_bits = torch.ldexp((fractions * 2048).trunc() / 2048, exponents)
    assert torch.equal(outputs[0], product)
    assert torch.equal(outputs[1], (product.relu() * (1638 / 16384)).half())  # 0.1, in 10 bits
    assert torch.equal(outputs[2], ((product + bias) * with_10_bits).half())


@pytest.mark.parametrize("fill", [0.0, torch.nan])
def test_an_output_half_written_is_an_error_whatever_it_held(fill):
    @jit()
    def kernel(x: Tensor([p.DYNAMIC, 32], F32), out: Tensor([p.DYNAMIC, 32], F32)):
        for tile in p.loop(x.shape[0] // 8):  # forgets a ragged last tile
            p.set_vec_tile_shapes(8, 32)
            out[tile * 8 :, 0:] = p.view(x, [8, 32], [tile * 8, 0]) * 2.0

    launch(kernel, torch.ones(16, 32), torch.full((16, 32), fill))
    launch(kernel, torch.ones(19, 32), torch.full((19, 32), fill), checks=False)
    message = rf"{line_of(kernel, 'out[tile')} out\[16, 0\] was never written \(96 of its 608"
    with pytest.raises(ZooError, match=message):
        launch(kernel, torch.ones(19, 32), torch.full((19, 32), fill))


def test_a_cache_written_at_a_slot_is_no_half_written_output():
    @jit()
    def kernel(x: Tensor([1, 32], F32), slot: Tensor([1], I32), cache: Tensor([8, 32], F32)):
        p.set_vec_tile_shapes(1, 32)
        cache[slot[0] :, 0:] = x + 1.0

    cache = torch.zeros(8, 32)
    launch(kernel, torch.ones(1, 32), torch.tensor([5]).int(), cache)
    assert cache[:, 0].tolist() == [0, 0, 0, 0, 0, 2, 0, 0]


def test_an_output_that_is_only_rebound_is_an_error():
    @jit()
    def alone(x: Tensor([8, 32], F32), out: Tensor([8, 32], F32)):
        p.set_vec_tile_shapes(8, 32)
        out = x * 2.0  # noqa: F841

    @jit()
    def first_of_two(x: Tensor([8, 32], F32), out: Tensor([8, 32], F32), other: Tensor([], F32)):
        p.set_vec_tile_shapes(8, 32)
        out = x * 2.0
        other[:] = out + 1.0

    said = "out was never written" if lacks("9.1") else ".*'out' cannot be reassigned"
    for kernel, count in ((alone, 2), (first_of_two, 3)):
        with pytest.raises(ZooError, match=f"{line_of(kernel, 'out = x')} {said}"):
            launch(kernel, *torch.ones(count, 8, 32))


def test_a_write_that_pypto_drops_is_an_error():
    @jit()
    def kernel(x: Tensor([4, 32], F32), out: Tensor([2, 2, 32], F32), other: Tensor([4, 32], F32)):
        p.set_vec_tile_shapes(4, 32)
        flat = p.reshape(out, [4, 32], inplace=True)
        for row in p.loop(4):
            flat[row:, 0:] = p.view(x, [1, 32], [row, 0]) * 2.0
            other[row:, 0:] = p.view(x, [1, 32], [row, 0]) * 3.0

    tensors = torch.ones(4, 32), (out := torch.ones(2, 2, 32)), torch.ones(4, 32)
    if not lacks("9.1"):  # which keeps the write
        launch(kernel, *tensors)
        assert out.eq(2).all()
        return
    with pytest.raises(ZooError, match=f"{line_of(kernel, 'flat[row')} out was never written"):
        launch(kernel, *tensors)


def test_a_tensor_passed_twice_may_be_updated_in_part():
    @jit()
    def kernel(x: Tensor([4, 32], F32), out: Tensor([4, 32], F32)):
        p.set_vec_tile_shapes(4, 32)
        out[1:, 0:] = x[:1] * 2.0

    x = torch.ones(4, 32)
    launch(kernel, x, x)
    assert x[:, 0].tolist() == [1, 2, 1, 1]


@jit()
def flattening(x: Tensor([1, 96], F32), out: Tensor([96], F32)):
    for first in p.loop(0, 96, 32):
        p.set_vec_tile_shapes(1, 32)
        flat = p.reshape(p.view(x, [1, 32], [0, first], valid_shape=[1, 32]), [32])
        p.set_vec_tile_shapes(32)
        out[first:] = flat * 2.0


def test_a_tile_that_moves_along_its_last_axis_is_reshaped_to_a_lower_rank():
    x, out = torch.randn(1, 96), torch.zeros(96)
    launch(flattening, x, out)
    assert torch.equal(out, 2 * x[0])


def test_a_loop_that_merging_trips_over_runs_as_written(monkeypatch):
    monkeypatch.setattr(merging, "widened", lambda loop: [][0])
    x, out = torch.randn(1, 96), torch.zeros(96)
    launch(flattening, x, out, checks=False)
    assert torch.equal(out, 2 * x[0])


@pytest.mark.parametrize("valid", [lambda row: 12, lambda row: 16 - row])
def test_a_valid_shape_larger_than_its_view_is_an_error(valid):
    @jit()
    def kernel(x: Tensor([16, 32], F32), out: Tensor([16, 32], F32)):
        for row in p.loop(0, 16, 8):
            p.set_vec_tile_shapes(8, 32)
            tile = p.view(x, [8, 32], [row, 0], valid_shape=[valid(row), 32])
            out[row:, 0:] = tile + 1.0

    message = rf"{line_of(kernel, 'p.view')} the valid shape \[{valid(0)}, 32\] is larger than"
    with pytest.raises(ZooError, match=message):
        launch(kernel, *torch.ones(2, 16, 32), checks=False)


def test_a_result_is_moved_into_an_output_of_another_shape_only_if_it_has_as_many_elements():
    @jit()
    def kernel(x: Tensor([4, 8], F32), out: Tensor([], F32)):
        p.set_vec_tile_shapes(4, 8)
        out[:] = p.sum(x, 0, True)

    x = torch.randn(4, 8)
    for out in (torch.zeros(8), torch.zeros(8, 1)):
        launch(kernel, x, out)
        torch.testing.assert_close(out.flatten(), x.sum(0))
    message = rf"{line_of(kernel, 'p.sum')} moves a tensor of \[1, 8\] into one of \[16\]"
    with pytest.raises(ZooError, match=message):
        launch(kernel, x, torch.zeros(16), checks=False)


def test_a_script_may_have_turned_pyptos_verification_on():
    @jit()
    def kernel(x: Tensor([4, 8], F32), out: Tensor([4, 8], F32)):
        p.set_vec_tile_shapes(4, 8)
        out[:] = x * 2.0

    x, out = torch.randn(2, 4, 8)
    p.set_verify_options(enable_pass_verify=True)
    try:
        launch(kernel, x, out)
    finally:
        p.set_verify_options(enable_pass_verify=False)
    assert torch.equal(out, 2 * x)


def test_prints_and_saves_show_tiles_with_their_loop_indices(capsys, monkeypatch, tmp_path):
    @jit()
    def kernel(x: Tensor([3, 16], F32), out: Tensor([3, 16], F32)):
        for row in p.loop(3, idx_name="row"):
            for column in p.loop(0, 16, 8, idx_name="column"):
                p.set_vec_tile_shapes(1, 8)
                tile = p.view(x, [1, 8], [row, column])
                p.pass_verify_print("from ", row * 16 + column, ": ", tile, cond=row >= 2)
                p.pass_verify_save(tile * 3.0, "thrice_$row", cond=row != 0, row=row)
                out[row:, column:] = tile + 1.0

    monkeypatch.chdir(tmp_path)
    x, out = torch.arange(48.0).view(3, 16), torch.zeros(3, 16)
    launch(kernel, x, out)
    assert torch.equal(out, x + 1)
    printed = capsys.readouterr().out.splitlines()
    assert [line.split(" ", 1)[1] for line in printed] == [
        f"[row=2, column={at}]: from {32 + at}: {x[2:, at : at + 8]}" for at in (0, 8)
    ]
    assert re.search(line_of(kernel, "verify_print")[:-1], printed[0])
    saved = tmp_path / "output/tensor"
    names = sorted(path.stem for path in saved.glob("*.data"))
    assert names == ["thrice_1_0", "thrice_1_8", "thrice_2_0", "thrice_2_8"]
    assert np.fromfile(saved / "thrice_1_8.data", np.float32).tolist() == (3 * x[1, 8:]).tolist()
    facts = ["key,value", "dtype,7", "shape,1x8", "element_count,8", "row,1", "column,8"]
    assert (saved / "thrice_1_8.csv").read_text().split() == facts


@pytest.mark.parametrize("parallel", [False, True])
def test_a_list_of_tiles_is_assembled_into_an_output(parallel):
    @jit()
    def kernel(x: Tensor([p.DYNAMIC, 32], F32), out: Tensor([p.DYNAMIC, 64], F32), whole):
        for row in p.loop(0, x.shape[0], 8):
            p.set_vec_tile_shapes(8, 32)
            tile = p.view(x, [8, 32], [row, 0])
            pieces = [(tile * 2.0, [row, 0]), (tile * 3.0, [row, 32])]
            p.assemble(pieces[: 1 + whole], out, parallel=parallel)

    x, out = torch.randn(20, 32), torch.full((20, 64), torch.nan)
    with pytest.raises(ZooError, match=line_of(kernel, "p.assemble") + r" out\[0, 32\] was never"):
        launch(kernel, x, out, False)
    launch(kernel, x, out, True)
    assert torch.equal(out, torch.cat([2 * x, 3 * x], 1))


@pytest.mark.parametrize("parallel", [False, True])
def test_a_list_of_tiles_keeps_the_rest_of_a_local(parallel):
    @jit()
    def kernel(x: Tensor([4, 32], F32), out: Tensor([16, 32], F32), later: Tensor([16, 32], F32)):
        p.set_vec_tile_shapes(4, 32)
        local = p.full([16, 32], 7.0, F32)
        p.assemble([(x * 2.0, [0, 0]), (x * 3.0, [8, 0])], local, parallel=parallel)
        out[:] = local + 1.0
        for row in p.loop(8, 16, 4):
            p.assemble([(x * 5.0, [row, 0])], local, parallel=parallel)
        for _ in p.loop(1):
            later[:] = local + 1.0

    x, (out, later), sevens = torch.randn(4, 32), torch.empty(2, 16, 32), torch.full((4, 32), 7.0)
    launch(kernel, x, out, later)
    assert torch.equal(out, torch.cat([2 * x, sevens, 3 * x, sevens]) + 1)
    assert torch.equal(later, torch.cat([2 * x, sevens, 5 * x, 5 * x]) + 1)


def test_two_kernels_may_share_an_annotation_under_two_names():
    rows = Tensor([8, 32], F32)

    @jit()
    def first(x: rows, out: Tensor([8, 32], F32)):
        p.set_vec_tile_shapes(8, 32)
        out[:] = x * 2.0

    @jit()
    def second(source: Tensor([8, 32], F32), target: rows):
        p.set_vec_tile_shapes(8, 32)
        target[:] = source + 1.0

    x, middle, out = torch.randn(3, 8, 32)
    launch(first, x, middle)
    launch(second, middle, out)
    assert torch.equal(out, 2 * x + 1)
