import pytest
import torch
from support.kernels import launcher
from torch.nn import functional

from zoo_core.ops import linear, norm, vocabulary

SHAPES = [(1, 16, 16), (17, 100, 72), (130, 576, 2000), (3, 5000, 330)]


@pytest.mark.parametrize(("rows", "inputs", "outputs"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_projections_accumulate_in_fp32(platform, rows, inputs, outputs, dtype):
    builders = (linear.linear, linear.linear_residual, linear.swiglu)
    launch = launcher({f.__name__: f(inputs, outputs, dtype) for f in builders}, platform)
    x, residual = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs)
    gate, up = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
    gated, plain = (x.double() @ weight.double().T for weight in (gate, up))
    torch.testing.assert_close(launch("linear", x, up), plain.float())
    torch.testing.assert_close(launch("linear_residual", x, up, residual), residual + plain.float())
    expected = (functional.silu(gated) * plain).to(dtype)
    torch.testing.assert_close(launch("swiglu", x, gate, up), expected, atol=1e-4, rtol=2**-7)


@pytest.mark.parametrize(("rows", "width"), [(1, 24), (17, 100), (130, 9000)])
def test_rms_norm(platform, rows, width):
    launch = launcher({"norm": norm.rms_norm(width, 0.1, torch.float32)}, platform)
    x, weight = torch.randn(rows, width), torch.randn(1, width)
    expected = functional.rms_norm(x, [width], weight[0], 0.1)
    torch.testing.assert_close(launch("norm", x, weight), expected)


def test_embedding(platform):
    launch = launcher({"embed": vocabulary.embedding(50, 40, torch.bfloat16)}, platform)
    ids, table = torch.randint(50, (131,), dtype=torch.int32), torch.randn(50, 40).bfloat16()
    assert torch.equal(launch("embed", ids, table), table[ids].float())


def test_greedy_pick_takes_the_first_best_candidate(platform):
    launch = launcher({"pick": vocabulary.greedy_pick(9000)}, platform)
    logits = -torch.rand(3, 9000) - 5
    logits[0, [8000, 4100]] = -1
    logits[1, 0] = -2
    logits[2, [8989, 8990]] = torch.tensor([-3.0, 7.0])
    assert launch("pick", logits, torch.arange(8990.0)[None]).tolist() == [[4100], [0], [8989]]
