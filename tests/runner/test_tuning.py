"""`zoo_core.tune`, and the search that `zoo tune` shares with it."""

import pypto
import pytest
import torch

import zoo_core
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_core import ZooError
from zoo_runner.tuning.search import quickest, search

WIDTH = 1024


def doubling(rows=4, columns=WIDTH, gain=2.0, twice=False):
    @pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128})
    def kernel(
        x: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
        out: pypto.Tensor([pypto.DYNAMIC, WIDTH], pypto.DT_FP32),
    ):
        for row in pypto.loop(0, x.shape[0], rows):
            pypto.set_vec_tile_shapes(rows, columns)
            out[row:, 0:] = pypto.view(x, [rows, WIDTH], [row, 0]) * (gain + twice)
        if twice:
            for row in pypto.loop(0, x.shape[0], rows):
                pypto.set_vec_tile_shapes(rows, columns)
                out[row:, 0:] = pypto.view(x, [rows, WIDTH], [row, 0]) * gain

    return kernel


def test_it_returns_the_quickest_choice_that_is_sound(capsys):
    x, out = torch.randn(256, WIDTH), torch.zeros(256, WIDTH)
    found = zoo_core.tune(doubling, {"rows": [1, 8, 128], "gain": (2.0, 2.5)}, x, out)
    assert found.choice == {"rows": 8, "gain": 2.0}
    dropped = {(*one.choice.values(),): one.dropped for one in found.table}
    assert [choice for choice, why in dropped.items() if not why] == [(1, 2.0), (8, 2.0)]
    assert dropped[8, 2.5] == "it changes out from what rows=1, gain=2.0 gives"
    assert "buffer" in dropped[128, 2.0]
    assert found.simulated
    assert str(found).splitlines()[1] == f"  rows=8, gain=2.0: {found.microseconds:.1f} µs"
    assert "Tried rows=1, gain=2.0" in capsys.readouterr().err
    assert not out.any()
    zoo_core.launch(found.kernel, x, out)
    assert torch.equal(out, 2 * x)


@pytest.mark.skipif(SINCE_0_2_1, reason="it orders a write after a write")
def test_a_choice_that_races_is_dropped():
    x, out = (torch.empty(16, WIDTH, device="meta") for _ in range(2))
    found = zoo_core.tune(doubling, {"twice": [True, False]}, x, out)
    assert found.choice == {"twice": False}
    assert found.table[0].dropped.startswith("it races")


@pytest.mark.parametrize(
    ("make", "choices", "message"),
    [
        (doubling(), {"rows": [1]}, "a function that returns a kernel"),
        (doubling, {"rows": 4}, r"choices\['rows'\] must be a list"),
        (doubling, {"rows": []}, r"choices\['rows'\] must be a list"),
        (doubling, [4], "must map each keyword"),
        (doubling, {"row": [4]}, "(?s)no choice can be used.*unexpected keyword argument 'row'"),
    ],
)
def test_bad_input_names_its_cause(make, choices, message):
    with pytest.raises(ZooError, match=message):
        zoo_core.tune(make, choices, *torch.zeros(2, 4, WIDTH))


def test_a_large_grid_is_searched_one_setting_at_a_time():
    def measure(choices):
        return [1.0 + abs(choice["a"] - 7) + abs(choice["b"] - 2) for choice in choices]

    table = search({"a": range(10), "b": range(10)}, measure, most_combinations=64)
    assert (len(table), quickest(table).choice) == (19, {"a": 7, "b": 2})
