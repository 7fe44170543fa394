"""What a validation says that it did not exercise, and the rule on accumulation."""

import json

import pytest
import torch
from support.checkpoints import edit_json
from support.op_cases import F32, p

from zoo_ascend.graph.call import Call
from zoo_core.errors import KernelError
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.coverage.watched import WatchedEmu

BF16 = p.DT_BF16


@p.frontend.jit()
def windowed(
    x: p.Tensor([p.DYNAMIC, 16], F32),
    last: p.Tensor([1], p.DT_INT32),
    out: p.Tensor([p.DYNAMIC, 16], F32),
):
    for row in p.loop(0, x.shape[0], 8):  # the loop
        p.set_vec_tile_shapes(8, 16)
        oldest = p.view(x, [1, 16], [(last[0] - 99).max(0), 0], valid_shape=[1, 16])  # the window
        tile = p.view(x, [8, 16], [row, 0])  # the tile
        if p.is_loop_begin(row):
            out[row:, 0:] = p.minimum(tile, 5.0)  # the clamp
        else:
            out[row:, 0:] = tile + oldest


def marked_line(source):
    file, line = source.rsplit(":", 1)
    with open(file) as lines:
        return lines.readlines()[int(line) - 1].partition("# ")[2].strip()


def test_each_thing_that_a_kernel_can_do_is_missed_until_it_is_done():
    tracker = Tracker()
    emu = WatchedEmu(tracker)

    def missed_after(rows, last, value):
        x = torch.full((rows, 16), value)
        emu.launch(windowed, x, torch.tensor([last], dtype=torch.int32), torch.empty_like(x))
        coverage = tracker.coverage(lambda goal: None)
        assert coverage.total - coverage.covered == len(coverage.uncovered)
        return {(marked_line(one.source), one.what) for one in coverage.uncovered}

    clamp = ("the clamp", "the minimum never changed a value")
    window = ("the window", "the max of a scalar and 0 never met one above that")
    assert missed_after(3, 2, 1.0) == {
        ("the loop", "the loop never ran three times or more"),
        ("the loop", "the loop never took the path where it is not the first iteration"),
        ("the tile", "the tile of x was never full on axis 0"),
        ("the window", "the max of a scalar and 0 never met one below that"),
        window,
        clamp,
    }
    assert missed_after(24, 2, 1.0) == {window, clamp}
    assert missed_after(24, 100, 9.0) == set()


def test_a_short_run_says_what_it_missed(zoo, folder):
    edit_json(folder / "config.json", attention_chunk_size=600)
    arguments = ("run", folder, "--validate", "--layers", 1, "--prompt-len", 9, "--platform", "emu")
    coverage = json.loads(zoo(*arguments, "--json")[1])["coverage"]
    missed = [one["what"] for one in coverage["uncovered"]]
    assert coverage["covered"] == coverage["total"] - len(missed) > 0
    assert "no sequence was longer than attention_chunk_size, which is 600" in missed
    assert any(what.startswith("it was never launched with") for what in missed)
    status, out, _ = zoo(*arguments)
    assert status == 0
    assert "no sequence was longer than attention_chunk_size" in out
    assert "incomplete coverage" in out.splitlines()[-1]


def halves(x, w, dtype):
    return [
        p.matmul(p.view(x, [16, 32], [0, k]), p.view(w, [32, 16], [k, 0]), dtype) for k in (0, 32)
    ]


def wide(tile):
    return p.cast(tile, F32)


# name: (the product of x and w, whether it accumulates in BF16)
PRODUCTS = {
    "in FP32": (lambda x, w: p.add(*halves(x, w, F32)), False),
    "rounded for the next product": (
        lambda x, w: p.matmul(p.matmul(x, w, BF16), p.view(w, [16, 16], [0, 0]), F32),
        False,
    ),
    "passed off as FP32": (lambda x, w: wide(p.matmul(x, w, BF16)), True),
    "halves added in BF16": (lambda x, w: wide(p.add(*halves(x, w, BF16))) * 2.0, True),
    "halves rounded first": (
        lambda x, w: p.add(*(wide(p.cast(h, BF16)) for h in halves(x, w, F32))) * 2.0,
        True,
    ),
}


def launch_checked(kernel, *shapes):
    tensors = [torch.ones(shape, dtype=torch.bfloat16) for shape in shapes]
    WatchedEmu(Tracker()).run(Call.bind(kernel, *tensors, torch.empty(16, 16)), checks=True)


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_must_accumulate_in_fp32(name):
    narrow = PRODUCTS[name][1]

    def product(x, w):  # PyPTO cannot read a lambda that a kernel calls
        return PRODUCTS[name][0](x, w)

    @p.frontend.jit()
    def kernel(
        x: p.Tensor([16, 64], BF16), w: p.Tensor([64, 16], BF16), out: p.Tensor([16, 16], F32)
    ):
        for _ in p.loop(1):
            p.set_vec_tile_shapes(16, 16)
            p.set_cube_tile_shapes([16, 16], [16, 16], [16, 16])
            out[0:, 0:] = product(x, w)

    if narrow:
        with pytest.raises(KernelError, match=r"test_coverage.py:\d+: it accumulates in bfloat16"):
            launch_checked(kernel, (16, 64), (64, 16))
    else:
        launch_checked(kernel, (16, 64), (64, 16))


def test_a_running_sum_must_be_carried_in_fp32():
    def summing(carried):
        @p.frontend.jit()
        def kernel(x: p.Tensor([64, 16], BF16), out: p.Tensor([16, 16], F32)):
            total = p.tensor([16, 16], carried, "total")
            for row in p.loop(0, 64, 16):
                p.set_vec_tile_shapes(16, 16)
                tile = wide(p.view(x, [16, 16], [row, 0]))
                if p.is_loop_begin(row):
                    total[:] = p.cast(tile * 2.0, carried)
                else:
                    total[:] = p.cast(wide(total) * 0.5 + tile, carried)
                out[0:, 0:] = wide(total) * 1.0

        return kernel

    launch_checked(summing(F32), (64, 16))
    with pytest.raises(KernelError, match="accumulates in bfloat16"):
        launch_checked(summing(BF16), (64, 16))
