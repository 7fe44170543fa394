"""Every verdict rests on the emulator, so it is held to PyPTO's own interpreter."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import op_cases
from support.op_cases import CASES, F16, F32, I8, I32, p

import zoo_core
from zoo_ascend.graph.adapter.history import lacks
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace_ahead


@pytest.fixture(scope="module")
def _cases_traced(request):
    """Together they cost one fork, not one each."""
    tensors = torch.empty(3, 8, 32, device="meta")
    chosen = (item for item in request.session.items if "_cases_traced" in item.fixturenames)
    cases = [CASES[item.callspec.params["name"]] for item in chosen]
    trace_ahead(Call.bind(op_cases.kernel_for(case), *tensors) for case in cases)


@pytest.mark.usefixtures("_cases_traced")
@pytest.mark.parametrize("name", CASES)
def test_every_op_agrees_with_sim(name):
    emulated = op_cases.run(CASES[name], "emu")
    assert (emulated != 77).any()
    torch.testing.assert_close(emulated, op_cases.run(CASES[name], "sim"), atol=1e-5, rtol=1e-5)


def first_row(case, values):
    a = torch.zeros(8, 32)
    a[0, : len(values)] = torch.tensor(values)
    return op_cases.run(case, "emu", a)[0, : len(values)].tolist()


@pytest.mark.skipif(lacks("9.1"), reason="this PyPTO has none of them")
def test_ops_that_the_interpreter_cannot_run():
    values = [-1, 5, 2, -7]
    assert first_row(lambda a, b: p.argmax(a, -1, True), values)[0] == 1
    assert first_row(lambda a, b: p.argmin(a, -1, True), values)[0] == 3
    assert first_row(lambda a, b: p.axpy_(a + 1.0, a, 2.0), values) == [-2, 16, 7, -20]


@pytest.mark.skipif(lacks("9.1"), reason="this PyPTO has no dequantize")
def test_dequantize_takes_away_the_zero_point_before_it_scales():
    def case(a, b):
        scales, zero_points = (p.reshape(p.full([1, 8], value, F32), [8]) for value in (3.0, 2.0))
        return p.dequantize(op_cases.int8(a), scales, F32, -1, zero_points)

    assert first_row(case, [1, -1]) == [(20 - 2) * 3, (-20 - 2) * 3]


@pytest.mark.skipif(lacks("9.1"), reason="this PyPTO has no atomic_add")
def test_atomic_adds_sum_up_and_do_not_race_with_each_other():
    @p.frontend.jit()
    def kernel(x: p.Tensor([32, 32], F32), out: p.Tensor([16, 32], F32)):
        p.set_vec_tile_shapes(8, 32)
        for row in p.loop(0, 32, 8):
            p.atomic_add(p.view(x, [8, 32], [row, 0]), [4, 0], out)

    x, out = torch.randn(32, 32), torch.ones(16, 32)
    zoo_core.launch(kernel, x, out, platform="emu", checks=True)
    torch.testing.assert_close(out[4:12], 1 + x.view(4, 8, 32).sum(0))
    assert out[:4].eq(1).all()
    assert zoo_core.races(kernel, x, out) == []


@pytest.mark.skipif(lacks("9.1"), reason="this PyPTO's index_add_ works on a tile")
def test_index_add_updates_an_argument_in_place():
    @p.frontend.jit()
    def kernel(x: p.Tensor([8, 32], F32), at: p.Tensor([8], I32), out: p.Tensor([4, 32], F32)):
        p.set_vec_tile_shapes(8, 32)
        p.index_add_(out, 0, at, x)

    x, at, out = torch.randn(8, 32), torch.arange(8).int() % 3, torch.ones(4, 32)
    zoo_core.launch(kernel, x, at, out, platform="emu", checks=True)
    torch.testing.assert_close(out, torch.ones(4, 32).index_add(0, at, x))


def test_where_the_interpreter_contradicts_the_docs_the_docs_win():
    assert first_row(lambda a, b: p.cast(a, I32), [1.7, -1.7]) == [1, -1]
    rounded = first_row(lambda a, b: p.cast(a, I32, p.CastMode.CAST_ROUND), [0.5, 2.5, -2.5])
    assert rounded == [1, 3, -3]
    for mode, expected in ((p.SaturationMode.ON, 127), (p.SaturationMode.OFF, -126)):
        to_int8 = partial(p.cast, dtype=I8, satmode=mode)
        assert first_row(lambda a, b, f=to_int8: p.cast(f(p.cast(a, F16)), F16), [130]) == [
            expected
        ]
    if lacks("9.1"):  # later tracers refuse the type on this chip
        assert first_row(lambda a, b: p.cast(a, p.DT_FP8E4M3), [1.125, 448]) == [1.125, 448]

    @p.frontend.jit()
    def count(out: p.Tensor([3, 8], I32)):
        for row in p.loop(3):
            p.set_vec_tile_shapes(1, 8)
            out[row:, 0:] = p.full([1, 8], row * -2 + 7, I32)

    out = torch.zeros(3, 8, dtype=torch.int32)
    zoo_core.launch(count, out, platform="emu")
    assert out[:, 0].tolist() == [7, 5, 3]


def test_a_scalar_too_large_for_its_type_is_infinite():
    assert first_row(lambda a, b: p.full([8, 32], -1e300, F32), [0]) == [-torch.inf]


def regrouped(x):
    """Through a higher rank, and back."""
    rows, valid = x.shape[0], x.valid_shape[0]
    grouped = p.reshape(x, [rows, 4, 8], valid_shape=[valid, 4, 8])
    p.set_vec_tile_shapes(4, 4, 8)
    grouped = grouped - p.amax(grouped, -1, True)
    result = p.reshape(grouped, [rows, 32], valid_shape=[valid, 32])
    p.set_vec_tile_shapes(4, 32)
    return result


# Each keeps values bounded, and a tile's valid rows.
STEPS = {
    "add": lambda x, y: x + y,
    "product": lambda x, y: p.clip(x * y, -3.0, 3.0),
    "maximum": lambda x, y: p.maximum(x, y * -0.5),
    "squash": lambda x, y: x / (p.exp(p.abs(y) * -1.0) + 1.0),
    "centre": lambda x, y: x - p.sum(y, -1, True) * (1 / 32),
    "peak": lambda x, y: y - p.amax(x, -1, True) * 0.5,
    "choose": lambda x, y: p.where(p.gt(y, 0.25), x, y),
    "regroup": lambda x, y: regrouped(x) * 0.5 + y,
    "swap": lambda x, y: p.view(
        p.concat([x[:, 8:], y[:, :8]], -1), x.shape, [0, 0], valid_shape=x.valid_shape
    ),
}
recipes = st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4)


def random_kernel(tile, even, odd, in_place, carried):
    def cooked(recipe, x, y):
        for step in recipe:
            x, y = STEPS[step](x, y), x
        return x

    def tile_of(tensor, row):
        return p.view(tensor, [tile, 32], [row, 0])

    @p.frontend.jit()
    def kernel(
        a: p.Tensor([p.DYNAMIC, 32], F32),
        b: p.Tensor([p.DYNAMIC, 32], F32),
        passes: p.Tensor([1], I32),
        out: p.Tensor([p.DYNAMIC, 32], F32),
    ):
        middle = p.tensor([a.shape[0], 32], F32, "middle")
        for row in p.loop(0, a.shape[0], tile):
            p.set_vec_tile_shapes(4, 32)
            if row // tile % 2 == 0:
                middle[row:, 0:] = cooked(even, tile_of(a, row), tile_of(b, row))
            else:
                middle[row:, 0:] = cooked(odd, tile_of(b, row), tile_of(a, row))
        total = p.tensor([1, 32], F32, "total")
        for _ in p.loop(1):
            p.set_vec_tile_shapes(4, 32)
            total[:] = p.full([1, 32], 0.5, F32)
        for _ in p.loop(passes[0]):
            for row in p.loop(0, a.shape[0], tile, submit_before_loop=True):
                p.set_vec_tile_shapes(4, 32)
                result = tile_of(middle, row) + tile_of(b, row) + total
                out[row:, 0:] = result
                if carried:
                    total[:] = p.amax(result, 0, True) * 0.25
            if in_place:
                for row in p.loop(0, a.shape[0], tile):
                    p.set_vec_tile_shapes(4, 32)
                    b[row:, 0:] = tile_of(out, row) * 0.5

    return kernel


@settings(max_examples=20)
@given(
    st.builds(
        random_kernel, st.sampled_from([1, 8, 16]), recipes, recipes, st.booleans(), st.booleans()
    ),
    st.integers(1, 37),
    st.integers(0, 2),
)
def test_random_kernels_agree_with_sim(kernel, rows, passes):
    a, b, out = torch.randn(3, rows, 32, generator=torch.Generator().manual_seed(rows))
    results = {}
    for platform in ("emu", "sim"):
        results[platform] = [t.clone() for t in (a, b, torch.tensor([passes]).int(), out)]
        zoo_core.launch(kernel, *results[platform], platform=platform)
    torch.testing.assert_close(results["emu"], results["sim"], atol=1e-5, rtol=1e-5)
    assert torch.equal(results["emu"][3], out) == (passes == 0)


def reshaping_kernel(source, lower_rank, destination, width):
    """Doubles x, of [4, 2, 32]: each choice is a way that PyPTO's makers move data."""

    def tile_at(x, flat, row, column):
        if source == "alias":
            tile = p.view(flat, [1, width], [row, column], valid_shape=[1, width])
        else:
            at = [row // 2, row % 2, column]
            tile = p.reshape(p.view(x, [1, 1, width], at, valid_shape=[1, 1, width]), [1, width])
        if not lower_rank:
            return tile * 2.0
        p.set_vec_tile_shapes(width)
        doubled = p.reshape(tile, [width]) * 2.0
        p.set_vec_tile_shapes(1, width)
        return p.reshape(doubled, [1, width])

    @p.frontend.jit()
    def kernel(x: p.Tensor([4, 2, 32], F32), out: p.Tensor([4, 2, 32], F32)):
        p.set_vec_tile_shapes(8, 32)
        flat = p.reshape(x, [8, 32], inplace=True)
        local = p.tensor([8, 32], F32, "local")
        for row in p.loop(8):
            for column in p.loop(0, 32, width):
                p.set_vec_tile_shapes(1, width)
                tile = tile_at(x, flat, row, column)
                if destination == "directly":
                    p.set_vec_tile_shapes(1, 1, width)
                    out[row // 2 :, row % 2 :, column:] = p.reshape(tile, [1, 1, width])
                else:
                    local[row:, column:] = tile
                if destination == "handed over":
                    out[:] = p.reshape(local, [4, 2, 32], inplace=True)
        if destination == "moved":
            for _ in p.loop(1):
                p.set_vec_tile_shapes(8, 32)
                out[:] = local + 0.0

    return kernel


@settings(max_examples=12)
@given(
    st.builds(
        reshaping_kernel,
        st.sampled_from(["alias", "view"]),
        st.booleans(),
        st.sampled_from(["directly", "handed over", "moved"]),
        st.sampled_from([8, 32]),
    )
)
def test_random_reshaping_kernels_agree_with_torch(kernel):
    x, out = torch.randn(2, 4, 2, 32)
    zoo_core.launch(kernel, x, out, platform="emu", checks=True)
    assert torch.equal(out, 2 * x)
