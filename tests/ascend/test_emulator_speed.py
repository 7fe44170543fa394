"""What makes the emulator quick changes no result: merged loops and packed weights."""

import pytest
import torch
from support.op_cases import F32, p

import zoo_core
from zoo_ascend.emu import packing
from zoo_ascend.emu.liveness import pruned
from zoo_ascend.emu.merging import merged
from zoo_ascend.graph import recording
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Loop, walk
from zoo_ascend.platforms import Emu
from zoo_core.ops.linear import linear


def tile(x, row, column=0, width=32):
    return p.view(x, [8, width], [row, column])


def whole(x, row):
    return p.view(x, [8, 32], [row, 0], valid_shape=[8, 32])


def looping(step):
    def store(x, row, out):
        p.set_vec_tile_shapes(8, 32)
        p.set_cube_tile_shapes([16, 16], [32, 32], [32, 32])
        for first, result in step(x, row):
            p.assemble(result, [first, 0], out)

    @p.frontend.jit()
    def kernel(x: p.Tensor([37, 32], F32), out: p.Tensor([80, 32], F32)):
        for row in p.loop(0, 32, 8):
            store(x, row, out)

    return kernel


# name: (each iteration's writes, whether they can run as one)
LOOPS = {
    "side by side": (lambda x, r: [(r, tile(x, r + 8) - p.amax(tile(x, r + 8), -1, True))], True),
    "a sum down each tile": (lambda x, r: [(r, whole(x, r) - p.sum(whole(x, r), 0, True))], True),
    "gaps between the writes": (lambda x, r: [(r * 2, whole(x, r) * whole(x, 3))], True),
    "products": (
        lambda x, r: [
            (r, p.matmul(p.matmul(whole(x, r), whole(x, r), F32, b_trans=True), whole(x, 1), F32))
        ],
        True,
    ),
    "writes that overlap": (lambda x, r: [(r // 2, whole(x, r) + 1.0)], False),
    "the next one overwrites": (
        lambda x, r: [(r, whole(x, r) + 1.0), (r + 8, whole(x, r) * 2.0)],
        False,
    ),
    "all write one place": (lambda x, r: [(0, whole(x, r) + 1.0)], False),
}


@pytest.mark.parametrize("name", LOOPS)
def test_only_independent_iterations_are_merged(name):
    step, mergeable = LOOPS[name]
    kernel, x, (ours, theirs) = looping(step), torch.randn(37, 32), torch.ones(2, 80, 32)
    zoo_core.launch(kernel, x, ours, platform="emu")
    zoo_core.launch(kernel, x, theirs, platform="sim")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-5)
    graph = pruned(recording.trace(Call.bind(kernel, x, ours)))
    *_, loop = (node for node in walk(graph.nodes) if isinstance(node, Loop))
    assert (merged(loop, graph) is not None) == mergeable


def test_a_value_carried_between_iterations_stays_carried():
    @p.frontend.jit()
    def running(x: p.Tensor([32, 32], F32), out: p.Tensor([32, 32], F32)):
        total = p.tensor([8, 32], F32, "total")
        for _ in p.loop(1):
            p.set_vec_tile_shapes(8, 32)
            total[:] = whole(x, 0) * 0.0
        for row in p.loop(0, 32, 8):
            p.set_vec_tile_shapes(8, 32)
            total[:] = total + whole(x, row)
            out[row:, 0:] = total * 1.0

    x, out = torch.randn(2, 32, 32)
    zoo_core.launch(running, x, out, platform="emu")
    torch.testing.assert_close(out, x.view(4, 8, 32).cumsum(0).view(32, 32))


@pytest.mark.parametrize(("size", "tiny", "packed"), [(1e-9, 1e-13, True), (3e5, 1e-9, False)])
def test_weights_are_packed_only_if_that_loses_no_bit(size, tiny, packed):
    weights = (torch.rand(48, 64).add(0.1) * size).bfloat16()
    weights[5, 7], out = tiny, torch.empty(64, 48)
    platform = Emu()
    platform.keep_constant(weights)
    platform.launch(linear(64, 48, torch.bfloat16), torch.eye(64).bfloat16(), weights, out, 16)
    assert torch.equal(out, weights.T.float())
    assert (packing.packed_product(weights) is not None) == (packed and packing._SUPPORTED)


def test_int8_products_are_exact_past_fp32s_whole_numbers():
    x, weight = torch.randint(100, 128, (2, 16, 5000), dtype=torch.int8)
    out, ones = torch.empty(16, 16), torch.ones(16, 1)
    Emu().launch(
        linear(5000, 16, torch.bfloat16, int8=True), x, ones, weight, ones.view(1, 16), out, 16
    )
    assert torch.equal(out, (x.long() @ weight.long().T).float())
